package optest

import (
	"math"
	"math/rand/v2"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/tensor"
)

// A Case is an op's attributes, with the shapes and values of its operands.
type Case struct {
	Attrs    customdevice.Attrs // a "dtype" of 0 stands for the type being tried
	Operands []Operand
	Accuracy Accuracy // of a conformance case
}

// An Accuracy says how far a float may be from the reference.
type Accuracy uint8

// The accuracies.
const (
	Exact   Accuracy = iota // the same bits, or NaN for NaN
	Rounded                 // within a few units in the last place
	Summed                  // within the error of adding up an operand's elements in any order
)

// An Operand says what a case feeds its op.
type Operand struct {
	Shape   tensor.Shape
	DType   tensor.DType // 0 for the type being tried
	Sharded bool

	// Values draws one element. It is nil where the extreme values are left to the caller of [Op.Extremes].
	Values func(random *rand.Rand, dtype tensor.DType) uint64
	// Signed asks that caller for random signs. Otherwise all have one sign, so that no sum cancels.
	Signed bool
}

// A caseList collects conformance cases. Their lengths should not be multiples of any vector or tile.
type caseList struct {
	replicas int
	cases    []Case
}

func (l *caseList) add(attributes attrs, accuracy Accuracy, operands ...Operand) {
	l.cases = append(l.cases, Case{attributes, operands, accuracy})
}

// Cases returns the op's conformance cases for a device of so many replicas.
func (op *Op) Cases(replicas int) []Case {
	l := caseList{replicas: replicas}
	if op.cases != nil {
		op.cases(&l)
	}
	return l.cases
}

// An extremeList collects the cases that run on extreme values, with two replicas if an operand is sharded.
type extremeList struct {
	terms    int // each sum that the op forms needs so many, in one case or another
	elements int // for an elementwise op: at its longest, more than one call of a loop
	few      int // for an op that only moves its elements
	cases    []Case
}

func (l *extremeList) add(attributes attrs, operands ...Operand) {
	l.cases = append(l.cases, Case{Attrs: attributes, Operands: operands})
}

// Extremes returns the cases in which to run the op on extreme float32 values, with sums of so many terms.
func (op *Op) Extremes(terms int) []Case {
	l := extremeList{terms: terms, elements: min(terms, 1<<15+5), few: min(terms, 1031)}
	if op.extremes != nil {
		op.extremes(&l)
	}
	return l.cases
}

// The operands of conformance cases.

func of(shape ...int) Operand         { return Operand{Shape: shape, Values: ordinary} }
func extremesOf(shape ...int) Operand { return Operand{Shape: shape, Values: extreme} }
func spikesOf(shape ...int) Operand   { return Operand{Shape: shape, Values: spiked} }

func conditionOf(shape ...int) Operand {
	return Operand{Shape: shape, Values: ordinary, DType: tensor.Bool}
}

// The operands of extreme cases.

func positives(shape ...int) Operand { return Operand{Shape: shape} }
func signed(shape ...int) Operand    { return Operand{Shape: shape, Signed: true} }

// within gives values from low up to high, in either kind of case.
func within(low, high float64, shape ...int) Operand {
	return Operand{Shape: shape, Values: func(random *rand.Rand, dtype tensor.DType) uint64 {
		return FromFloat(dtype, low+(high-low)*random.Float64())
	}}
}

// indicesOf gives whole numbers below the limit, in either kind of case.
func indicesOf(dtype tensor.DType, limit uint64, shape ...int) Operand {
	return Operand{Shape: shape, DType: dtype, Values: func(random *rand.Rand, _ tensor.DType) uint64 {
		return FromFloat(dtype, float64(random.Uint64N(limit)))
	}}
}

func (o Operand) shard() Operand {
	o.Sharded = true
	return o
}

// ordinary values are small, and often tie.
func ordinary(random *rand.Rand, dtype tensor.DType) uint64 {
	switch {
	case dtype == tensor.Bool:
		return random.Uint64N(2)
	case dtype.IsInteger():
		return Wrap(dtype, random.Uint64N(19)-9)
	case random.IntN(4) == 0:
		return FromFloat(dtype, float64(random.IntN(5)-2))
	}
	return FromFloat(dtype, 4*random.Float64()-2)
}

var extremeFloats = []float64{
	math.NaN(), math.Inf(1), math.Inf(-1), 0, math.Copysign(0, -1), 1, -1, 0.5, -2.5, 90, -110, 300, 65520, 1<<24 + 2, -1 << 40, 1e-20, 1e30, -1e300,
}

// extreme values are the awkward floats, or integers of any size with the type's limits among them.
func extreme(random *rand.Rand, dtype tensor.DType) uint64 {
	if dtype.IsInteger() && random.IntN(2) == 0 {
		return Wrap(dtype, random.Uint64())
	}
	return FromFloat(dtype, extremeFloats[random.IntN(len(extremeFloats))])
}

// spiked values are ordinary but for a few, and so have one sum in any order.
func spiked(random *rand.Rand, dtype tensor.DType) uint64 {
	if random.IntN(8) == 0 {
		return FromFloat(dtype, extremeFloats[random.IntN(3)])
	}
	return ordinary(random, dtype)
}
