package job

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/internal/digest"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// A step across processes ends in three phases:
//
//	prepare  each process makes sure that nothing of its own can refuse the commit any more
//	vote     each sends its ballot to all, in one collective
//	commit   each that holds every ballot, and no refusal, commits without a further message
//
// No protocol can make its last message certain, so one process may commit while another, which missed a ballot, gives
// up. Each ballot therefore counts its process's commits. Once the counts differ no vote passes, so they never change again.

// A Step is one process's part in a step of the job. It takes one Vote, and then one End. It has groups of its own, so
// that a process which drops out early cannot put the next step out of turn.
type Step struct {
	job         *Job
	step        *customdevice.Step
	number      uint64 // the same in every process
	processes   *collective.Comm
	members     []*collective.Comm
	group       *collective.Group
	collectives int           // guarded by the job's mutex
	claims      claims        // likewise
	meetings    digest.Digest // numbers the ops in which replicas may meet, for Derive
}

// A Write is a value that a step would give to a mirrored variable.
type Write struct {
	Variable string
	Lineage  digest.Digest // where two processes have the same, they have the same value
	Read     func() (*tensor.Tensor, error)
}

// Each step has three numbers for groups of the processes, and each alarm has one.
func workGroup(step uint64) uint64       { return 2 * step }
func comparisonGroup(step uint64) uint64 { return 2*step + 1 }
func asideGroup(step uint64) uint64      { return 1<<63 | step }
func alarmGroup(alarm uint64) uint64     { return 1<<62 | alarm }

func duplicate(c *collective.Comm, number uint64) *collective.Comm {
	return (*collective.Comm)((*ccl.Comm)(c).Duplicate(number))
}

// Begin starts a step.
func (j *Job) Begin(step *customdevice.Step) (*Step, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.current != nil {
		return nil, tensor.Errorf(tensor.FailedPrecondition, "the device spans processes, and so runs one step at a time; let the other Run return first")
	}
	j.begun++
	s := &Step{job: j, step: step, number: j.begun, processes: duplicate(j.processes, workGroup(j.begun))}
	for _, member := range j.members {
		s.members = append(s.members, duplicate(member, s.number))
	}
	s.group = driver.GroupOf(s.members)
	if j.native {
		(*ccl.Group)(s.group).HoldVotes()
	}
	j.current = s
	return s, nil
}

type ballot struct {
	Number  uint64        `json:"number"`
	Commits uint64        `json:"commits"` // of earlier steps
	What    string        `json:"what"`
	Writes  digest.Digest `json:"writes"`
	Claims  claims        `json:"claims"`
}

// Vote gets a description of the step, its writes and its error, once nothing else in this process can fail it.
// It returns an error unless every process has succeeded in the same step, with the same writes.
func (s *Step) Vote(ctx context.Context, what string, writes []Write, err error) error {
	j := s.job
	own := ballot{Number: s.number, Commits: j.commits, What: what}
	j.mu.Lock()
	own.Claims = s.claims
	j.mu.Unlock()
	for _, w := range writes {
		own.Writes += digest.Text(w.Variable).Add(w.Lineage) // a sum, since their order is free
	}
	// A process that knows of a divergence still votes, so that the others learn of it.
	ballots, voteErr := s.tally(ctx, own, err)
	if j.diverged == nil {
		j.diverged = divergence(ballots)
	}
	for _, b := range ballots {
		s.number = max(s.number, b.Number) // a process that has missed a step catches up with the others' groups
	}
	switch {
	case j.diverged != nil:
		return j.diverged
	case err == nil && ballots == nil:
		return inDoubt(voteErr)
	}
	if err := cmp.Or(contradiction(ballots), voteErr); err != nil {
		return err
	}
	if other := dissenter(ballots, func(b ballot) string { return b.What }); other > 0 {
		return invalid.Argument("the processes must agree on which step they are in, but process 0 has %s, and process %d has %s", ballots[0].What, other, ballots[other].What)
	}
	if err := unmatchedClaims(ballots); err != nil {
		return err
	}
	if dissenter(ballots, func(b ballot) digest.Digest { return b.Writes }) > 0 {
		return s.compare(ctx, writes)
	}
	return nil
}

// leaveAfter is how long a vote goes on before its process tells all others that it has left the step's groups.
const leaveAfter = 200 * time.Millisecond

// tally exchanges the ballots, and ends the step's groups. A process that still waits in one of those must be told that
// this one has left. That takes a message to each, so it is put off while the vote may yet show that nobody waits.
func (s *Step) tally(ctx context.Context, own ballot, err error) ([]ballot, error) {
	groups := append(slices.Clone(s.members), s.processes)
	left := make(chan struct{})
	leave := func() {
		defer close(left)
		for _, c := range groups {
			c.Leave(err)
		}
	}
	timer := time.AfterFunc(leaveAfter, leave)
	leaveNow := func() {
		if timer.Stop() {
			leave()
		}
		<-left
	}
	if err != nil {
		leaveNow()
	}
	ballots, voteErr := Tally(ctx, s.job.processes, stepVote, own, err)
	if voteErr != nil {
		leaveNow()
	} else if !timer.Stop() {
		<-left
	}
	for _, c := range groups {
		(*ccl.Comm)(c).Forget()
	}
	return ballots, voteErr
}

// End says what this process has made of the step, and lets the next begin.
func (s *Step) End(committed bool) {
	j := s.job
	j.mu.Lock()
	defer j.mu.Unlock()
	if committed {
		j.commits++
	}
	j.begun, j.current = s.number, nil
}

// dissenter returns the first process whose ballot says something else than the first's, or -1.
func dissenter[T comparable](ballots []ballot, field func(ballot) T) int {
	return slices.IndexFunc(ballots, func(b ballot) bool { return field(b) != field(ballots[0]) })
}

func divergence(ballots []ballot) error {
	other := dissenter(ballots, func(b ballot) uint64 { return b.Commits })
	if other < 0 {
		return nil
	}
	return tensor.Errorf(tensor.FailedPrecondition,
		"process 0 has committed %d steps and process %d has committed %d, since a vote did not reach them all, so their variables may differ; "+
			"start the job again from its last checkpoint, and raise the collectives' timeout if the vote was only late",
		ballots[0].Commits, other, ballots[other].Commits)
}

func inDoubt(cause error) error {
	return fmt.Errorf("the vote on the step did not end here, so it changed nothing in this process, and no later step will succeed if it did in another: %w", cause)
}

// A written is what one process would give a mirrored variable.
type written struct {
	Variable []byte `json:"variable"` // which need not be UTF-8
	Value    string `json:"value"`
}

func (w written) compare(other written) int {
	return cmp.Or(slices.Compare(w.Variable, other.Variable), cmp.Compare(w.Value, other.Value))
}

// compare goes on with a vote in which the processes came to their mirrored values in different ways, and so have to
// look at the elements. It has a group of its own, since a process that missed a ballot takes no part.
func (s *Step) compare(ctx context.Context, writes []Write) error {
	processes := duplicate(s.job.processes, comparisonGroup(s.number))
	defer processes.Leave(nil)
	own, err := describeWrites(writes)
	all, voteErr := Tally(ctx, processes, valueVote, own, err)
	switch {
	case err == nil && all == nil:
		return inDoubt(voteErr)
	case voteErr != nil:
		return voteErr
	}
	for process, other := range all {
		if err := drift(all[0], other, process); err != nil {
			return err
		}
	}
	return nil
}

func describeWrites(writes []Write) (sorted []written, _ error) {
	for _, w := range writes {
		t, err := w.Read()
		if err != nil {
			return nil, fmt.Errorf("comparing variable %q with the other processes: %w", w.Variable, err)
		}
		sorted = append(sorted, written{[]byte(w.Variable), Describe(t)})
	}
	slices.SortFunc(sorted, written.compare)
	return sorted, nil
}

// drift names the first variable to which process 0 and another would not give the same value.
func drift(first, other []written, process int) error {
	for len(first) > 0 && len(other) > 0 && first[0].compare(other[0]) == 0 {
		first, other = first[1:], other[1:]
	}
	rest := slices.Concat(first, other)
	if len(rest) == 0 {
		return nil
	}
	variable := slices.MinFunc(rest, written.compare).Variable
	valueIn := func(writes []written) string {
		if len(writes) == 0 || !slices.Equal(writes[0].Variable, variable) {
			return "no new value"
		}
		return writes[0].Value
	}
	return invalid.Argument("variable %q is mirrored, but process 0 gives it %s, and process %d gives it %s; "+
		"compute it from the same values everywhere, combine them first as with parallel.AllReduce, or make it per-device",
		variable, valueIn(first), process, valueIn(other))
}
