package array

import (
	"cmp"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// Apply computes f on the operands as they are seen, or on each replica's examples of them.
//
// The signature names the axes along which f works independently, as in "n,->n" for a convolution of images with
// filters. It has a letter for each first axis of each operand and result, and f may mix along those marked "_" or left
// out. A "*" ends an operand that f broadcasts along its lettered axes.
//
// The examples stay divided if they lie along a letter of the results, and are made whole if not.
func Apply(signature string, f Func, arrays ...Array) []Array {
	left, right, _ := strings.Cut(signature, "->")
	operands := make([]operand, len(arrays))
	for i, letters := range strings.Split(left, ",") {
		operands[i].Array = arrays[i]
		operands[i].letters, operands[i].broadcasts = strings.CutSuffix(letters, "*")
		Require(!arrays[i].IsZero(), "an input that it needs is left out")
		Require(len(operands[i].letters) <= arrays[i].Rank(), "an input is %v, which has too few axes", arrays[i])
	}
	lengths := lengthsOf(operands)
	letter, outer := alignExamples(operands, lengths, right)
	stored := make([]data, len(operands))
	for i, o := range operands {
		stored[i] = o.stored()
	}
	e, resultLetters := arrays[0].env, strings.Split(right, ",")
	var results []Array
	for i, d := range e.compute(f, stored...) {
		result := Array{env: e, data: d, shape: slices.Clone(d.shape()), order: Axes(0, len(d.shape()))}
		for axis, l := range []byte(resultLetters[i]) {
			if l != mixed {
				result.shape[axis] = lengths[l]
			}
			if l == letter {
				result.examples = placement{axis, outer}
			}
		}
		results = append(results, result.checked())
	}
	return results
}

// One is Apply for a single result.
func One(signature string, f func(s *ops.Scope, in []ops.Handle) ops.Handle, arrays ...Array) Array {
	return Apply(signature, single(f), arrays...)[0]
}

const mixed = '_'

// Letters returns the part of a signature for an array that has so many axes, of which the given ones are mixed.
func Letters(rank int, mixedAxes ...int) string {
	letters := []byte("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789@#"[:rank])
	for _, axis := range mixedAxes {
		letters[axis] = mixed
	}
	return string(letters)
}

type operand struct {
	Array
	letters    string
	broadcasts bool
}

func (o operand) letter(axis int) byte {
	if axis >= len(o.letters) {
		return mixed
	}
	return o.letters[axis]
}

// loose returns the axes that need not be stored at their whole length, and the others.
func (o operand) loose() (loose, others []int) {
	for axis := range o.shape {
		if o.broadcasts && o.letter(axis) != mixed {
			loose = append(loose, axis)
		} else {
			others = append(others, axis)
		}
	}
	return loose, others
}

func (o operand) stored() data {
	_, others := o.loose()
	return o.inOrder().filled(others).data
}

// lengthsOf returns the length that the operands agree on for each letter.
func lengthsOf(operands []operand) map[byte]int {
	lengths, fixed := map[byte]int{}, map[byte]bool{}
	for _, o := range operands {
		for axis, l := range []byte(o.letters) {
			length := o.shape[axis]
			switch {
			case l == mixed:
			case length == 1 && o.broadcasts && !fixed[l]:
				lengths[l] = 1
			case length != 1 || !o.broadcasts:
				Require(!fixed[l] || lengths[l] == length, "the shapes of its inputs do not fit each other: one has a length of %d where another has %d", length, lengths[l])
				lengths[l], fixed[l] = length, true
			}
		}
	}
	return lengths
}

// alignExamples leaves the operands with their examples along one letter, or with none.
func alignExamples(operands []operand, lengths map[byte]int, results string) (letter byte, outer int) {
	for i, o := range operands {
		loose, _ := o.loose()
		operands[i].Array = o.compacted(loose)
		if !o.examples.exists() {
			continue
		}
		l := o.letter(o.examples.axis)
		fits := l != mixed && strings.IndexByte(results, l) >= 0 && o.shape[o.examples.axis] == lengths[l]
		if fits && outer == 0 {
			letter, outer = l, o.examples.outer
		}
		if !fits || l != letter || o.examples.outer != outer {
			operands[i].Array = o.whole()
		}
	}
	for i, o := range operands {
		axis := strings.IndexByte(o.letters, letter)
		if axis >= 0 && !o.examples.exists() && (!o.broadcasts || o.storedDim(axis) != 1) {
			operands[i].Array = o.divided(placement{axis, outer})
		}
	}
	return letter, outer
}

// Map computes an elementwise function, with NumPy's broadcasting.
func Map(f func(s *ops.Scope, in []ops.Handle) ops.Handle, arrays ...Array) Array {
	var shape tensor.Shape
	for _, a := range arrays {
		Require(!a.IsZero(), "an input that it needs is left out")
		shape = Broadcast(shape, a.shape)
	}
	aligned := make([]Array, len(arrays))
	for i, a := range arrays {
		aligned[i] = a.WithRank(len(shape))
	}
	order, letters := leader(aligned).order, Letters(len(shape))
	for i, a := range aligned {
		aligned[i] = a.Transpose(order...)
	}
	signature := strings.Join(slices.Repeat([]string{letters + "*"}, len(arrays)), ",") + "->" + letters
	return One(signature, func(s *ops.Scope, in []ops.Handle) ops.Handle {
		return f(s, withoutLeadingOnes(s, in))
	}, aligned...).Transpose(Inverse(order)...)
}

// withoutLeadingOnes turns a bias into the vector, and a factor into the scalar, that fused kernels look for. One
// operand keeps its axes.
func withoutLeadingOnes(s *ops.Scope, in []ops.Handle) []ops.Handle {
	leadsWithOne := func(h ops.Handle) bool { return h.Type().Kind == customdevice.Mirrored && h.Dim(0) == 1 }
	whole := slices.MaxFunc(in, func(a, b ops.Handle) int { return cmp.Compare(a.Len(), b.Len()) })
	if i := slices.IndexFunc(in, func(h ops.Handle) bool { return !leadsWithOne(h) }); i >= 0 {
		whole = in[i]
	}
	for i, h := range in {
		if h == whole || !leadsWithOne(h) {
			continue
		}
		shape := h.Type().Shape()
		for len(shape) > 0 && shape[0] == 1 {
			shape = shape[1:]
		}
		in[i] = ops.Reshape(s, h, shape...)
	}
	return in
}

// Along computes a function that works along some axes and keeps the rank. It is told where those are stored.
func (a Array) Along(axes []int, f func(s *ops.Scope, x ops.Handle, axes []int) ops.Handle) Array {
	places := pick(Inverse(a.order), AxesOf(axes, a.Rank()))
	letters := Letters(a.Rank(), places...)
	along := func(s *ops.Scope, in []ops.Handle) ops.Handle { return f(s, in[0], places) }
	return One(letters+"*->"+letters, along, a.Transpose(a.order...)).Transpose(Inverse(a.order)...)
}

// WithLast returns the array with an axis last and the others as they are stored, and the way back for a result.
func (a Array) WithLast(axis int) (_ Array, back func(Array) Array) {
	order := moved(a.order, a.Axis(axis), a.Rank()-1)
	return a.Transpose(order...), func(result Array) Array { return result.Transpose(Inverse(order)...) }
}

// Rowwise computes a function that works along its first operand's last axis, which is the given one. The other
// operands are the same for all rows.
func (a Array) Rowwise(axis int, f func(s *ops.Scope, in []ops.Handle) ops.Handle, others ...Array) Array {
	rows, back := a.WithLast(axis)
	letters := Letters(a.Rank() - 1)
	return back(One(letters+"*"+strings.Repeat(",", len(others))+"->"+letters, f, append([]Array{rows}, others...)...))
}
