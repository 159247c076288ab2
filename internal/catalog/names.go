package catalog

import (
	"slices"
	"strings"
	"sync/atomic"
)

// A program may have registered an op under a name that a later release gives to a built-in one. So that it keeps
// working, such an op yields its name to the program's, and then goes by that of its twin: "lockstep.Sin" for "Sin". The
// library asks for its own ops through [Own], and so never gets the program's.

// reserved are the names of the first release, which no program can have taken. The list never grows.
var reserved = strings.Fields(`
	Abs Add Alias AllFinite AllGather AllReduce AllToAll And ArgMax Assert AssignAddVariable AssignSubVariable
	AssignVariable AveragePool2D AveragePool2DGradient Barrier Broadcast BroadcastLike BroadcastTo Call Cast Concat
	Const Conv2D Conv2DFilterGradient Conv2DInputGradient Count CreateVariable CrossEntropy CrossEntropyGradient
	DestroyVariable DeviceIndex Div Equal Erf Exp ExpandDims Fill FillLike FlushDenormals Gather GatherToRoot Iota Less
	LessEqual Log LogSoftmax MatMul Max MaxPool2D MaxPool2DGradient Maximum Min Minimum Mul MulAdd Neg Not NotEqual Or
	OwnRows Pack Pad PadLike Permute RandomAt RandomNormal RandomUniform ReadVariable Reduce ReduceScatter Relu
	ReluGradient Reshape ReshapeLike ScatterAdd ScatterFromRoot Shard Sigmoid Slice Softmax Softplus SplitLike Sqrt
	StopGradient Sub Sum SumLike Tanh Transfer Transpose Unpack Unwrap Vary Where`)

// TwinName returns what a built-in op is called once it has yielded its name.
func TwinName(name string) string { return "lockstep." + name }

// A claim says who has a name that is not reserved. It leaves the state unclaimed once, and for good.
type claim struct {
	state atomic.Int32
	twin  *Op
}

const (
	unclaimed int32 = iota
	kept            // a step has called the built-in op by this name, which traces and tapes may now hold
	yielded
)

// anyYielded spares most programs a second look-up for each op.
var anyYielded atomic.Bool

// defineTwin adds the records that an op needs if it yields its name. [All] leaves them out.
func defineTwin(op Op) {
	if slices.Contains(reserved, op.Name) {
		return
	}
	original := records[op.Name]
	op.Name = TwinName(op.Name)
	revisions := op.revisions()
	for _, revision := range revisions {
		records[revision.Name] = revision
	}
	original.claim = &claim{twin: revisions[0]}
}

// Twins returns the revisions of the op under the name that it has once it has yielded its own, or none if it cannot.
func (op *Op) Twins() []*Op {
	if op.claim == nil {
		return nil
	}
	return op.claim.twin.versions
}

// Yield gives up the op's name, and reports whether it could. Its [Op.Twins] must be known to devices by then.
func (op *Op) Yield() bool {
	if op.claim == nil {
		return false
	}
	anyYielded.Store(true)
	return op.claim.state.CompareAndSwap(unclaimed, yielded)
}

// Keep reports whether the op still has its name, and if so has it keep that from now on.
func (op *Op) Keep() bool {
	if op.claim == nil {
		return true
	}
	if op.claim.state.Load() == unclaimed {
		op.claim.state.CompareAndSwap(unclaimed, kept)
	}
	return op.claim.state.Load() == kept
}

func (op *Op) hasYielded() bool { return op.claim != nil && op.claim.state.Load() == yielded }

// Own returns the name that reaches a built-in op, whatever the program has registered.
func Own(name string) string {
	if !anyYielded.Load() {
		return name
	}
	if op := records[name]; op != nil && op.hasYielded() {
		return op.claim.twin.Name
	}
	return name
}
