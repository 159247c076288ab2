// Package optest holds what the tests need of each built-in op: its reference, the types that it takes, its
// conformance cases, its extreme inputs and the functions that check its gradient. Each op has one entry, in the
// file of its family.
//
// A reference says what an op means in the plainest code, one element at a time. Devices are checked against it,
// so it shares nothing with their kernels, shape rules or decompositions. Users' programs link this package through
// testutil, so it must not import testing.
package optest

import (
	"fmt"
	"slices"
	"sync"

	"github.com/lockstep/lockstep/customdevice"
)

// An Op is what the tests need of one op.
type Op struct {
	Name string

	reference reference
	types     typeSet // nil for every type

	cases    func(*caseList)    // for testutil.TestDevice, which tries each on every type
	extremes func(*extremeList) // nil if readsNoFloats
	// ExtremesFloor is an absolute error that is allowed on extreme inputs, beside the relative one.
	ExtremesFloor float64

	// Gradients may be empty if the op stops gradients, or if another op's second derivative uses its rule.
	// The ops that move values between devices are checked together, in autodiff/rules_test.go.
	Gradients []Gradient
	// GradientsTestedElsewhere marks an op that takes no float64 values, which finite differences need.
	GradientsTestedElsewhere bool
	// NoGradientRule marks an op that reads an operand and does not stop gradients, but has no rule. Most give no floats.
	NoGradientRule bool

	// HasEffect marks an op that must run even if nothing uses its results.
	HasEffect bool
	// ReadsRank marks an op whose results depend on which replica runs it, though it is no collective and has no offsets.
	ReadsRank bool

	// Collective marks the ops of the families that are also tried on several devices at once.
	Collective bool
	// Elementwise marks an op whose kernel, if it has one, must be able to join a fused chain.
	Elementwise   bool
	readsNoFloats bool
	// forwards marks an op that only hands buffers or graphs to other devices. It has no reference and no cases, since
	// testutil.TestDevice has rules of its own for it.
	forwards bool
}

// All returns every entry, the simplest families first, so that a broken device fails on a simple op. They must not
// be changed.
func All() []*Op { return all() }

var all = sync.OnceValue(func() []*Op {
	local := slices.Concat(elementwiseOps(), mathOps(), sourceOps(), placementOps(), variableOps(), layoutOps(), indexingOps(),
		rearrangingOps(), orderedOps(), elementOps(), resizeOps(), rowOps(),
		reductionOps(), matMulOps(), windowOps(), wideningOps(), recurrentOps(), softmaxOps(),
		activationOps(), rowNormOps(), channelNormOps(), attentionOps(), rotaryOps(), linearLossOps())
	together := slices.Concat(collectiveOps(), exchangeOps(), routingOps())
	for _, op := range together {
		op.Collective = true
	}
	return slices.Concat(local, together)
})

// Lookup returns the entry of a built-in op, or an error that says how to add it.
func Lookup(name string) (*Op, error) {
	for _, op := range all() {
		if op.Name == name {
			return op, nil
		}
	}
	return nil, fmt.Errorf("%s has no entry in internal/optest; add one to the file of its family, with its reference, "+
		"types, cases, extremes and gradients, which unaryOp and binaryOp supply for an elementwise op", name)
}

type attrs = customdevice.Attrs

// A call is one replica's application of an op.
type call struct {
	attrs
	in      []Array
	replica int
	all     [][]Array // every replica's operands
}

func (c call) axis() int { return fromEnd(c.Int("axis"), len(c.in[0].Shape)) }

// A reference gives an op's results on one replica.
type reference func(c call) []Array

func one(f func(c call) Array) reference { return func(c call) []Array { return []Array{f(c)} } }

func firstOperand(c call) []Array { return c.in[:1:1] }
func noResults(call) []Array      { return nil }

// Apply returns each replica's results by the reference, from each replica's operands, which must be valid for the op.
func (op *Op) Apply(attributes customdevice.Attrs, operands [][]Array) [][]Array {
	results := make([][]Array, len(operands))
	for replica, in := range operands {
		results[replica] = op.reference(call{attributes, in, replica, operands})
	}
	return results
}
