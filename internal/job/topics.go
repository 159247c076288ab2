package job

// A Topic is something that the processes tell each other, in one collective that is labelled with it, or in a claim. So processes
// that have gone different ways are told where each is. Releases that can join compare the labels.
type Topic struct{ label string }

// Joining.
var (
	collectiveLibraries = Topic{"their libraries of native collectives"}
	shardingChoice      = Topic{"which variables to shard"}
)

// Steps.
var (
	stepVote   = Topic{"the vote on a step"}
	valueVote  = Topic{"the vote on a step's values"} // only where lineages differ
	WholeBatch = Topic{"the whole batch that parallel.Shard takes (for one process's rows, use parallel.ShardLocal)"}
	PartShapes = Topic{"pack"}
)

// Variables and their files.
var (
	Mirrors     = Topic{"mirrors"}
	Digests     = Topic{"the digests of their variables"}
	Saved       = Topic{"having saved"}
	Holder      = Topic{"who has the next rows of the weights"}
	Parts       = Topic{"the parts of the checkpoint"}
	PartSaved   = Topic{"having saved their parts"}
	LoadCodes   = Topic{"loading"}
	Loaded      = Topic{"having loaded"}
	SameFile    = Topic{"the file from which each loads its rows"}
	Finite      = Topic{"whether a weight is finite"}
	Locked      = Topic{"locking the checkpoints"}
	Writable    = Topic{"being able to save"}
	StoredSteps = Topic{"the steps in the store, which they must share"}
)

// Training.
var (
	Settings     = Topic{"the job's settings"}
	LearningRate = Topic{"the learning rate"}
	Traces       = Topic{"their traces"}
	GoingOn      = Topic{"going on to the next batch"}
	Evaluating   = Topic{"the next batch to evaluate"}
	Cursors      = Topic{"their cursors"}
	Monitors     = Topic{"having started the monitors"}
)
