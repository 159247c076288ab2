package array

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// storedDim returns the stored length of an axis, or -1 for that of the examples.
func (a Array) storedDim(axis int) int {
	if a.examples.on(axis) {
		return -1
	}
	return a.data.shape()[slices.Index(a.order, axis)]
}

// repeats reports whether an axis is stored once for its whole length.
func (a Array) repeats(axis int) bool { return a.shape[axis] > 1 && a.storedDim(axis) == 1 }

// significant returns, in stored order, the axes whose place matters.
func (a Array) significant() []int {
	return slices.DeleteFunc(slices.Clone(a.order), func(axis int) bool { return a.storedDim(axis) == 1 })
}

// Transpose makes axis order[i] axis i. It moves nothing.
func (a Array) Transpose(order ...int) Array {
	Require(len(order) == a.Rank(), "order %v does not list each axis of %v", order, a)
	order = AxesOf(order, a.Rank())
	places := Inverse(order)
	a.shape, a.order = pick(a.shape, order), pick(places, a.order)
	if a.examples.exists() {
		a.examples.axis = places[a.examples.axis]
	}
	return a
}

// MoveAxis transposes so that one axis comes to another place, and the others keep their order.
func (a Array) MoveAxis(from, to int) Array {
	return a.Transpose(moved(Axes(0, a.Rank()), a.Axis(from), a.Axis(to))...)
}

func moved(order []int, axis, place int) []int {
	others := slices.DeleteFunc(slices.Clone(order), func(other int) bool { return other == axis })
	return slices.Insert(others, place, axis)
}

// Inverse returns the order that undoes another.
func Inverse(order []int) []int {
	inverse := make([]int, len(order))
	for place, axis := range order {
		inverse[axis] = place
	}
	return inverse
}

func pick(values, indices []int) []int {
	picked := make([]int, len(indices))
	for i, index := range indices {
		picked[i] = values[index]
	}
	return picked
}

// Expand repeats the array to the shape that it has in common with another, by NumPy's rules. It copies nothing.
func (a Array) Expand(shape ...int) Array {
	shape = Broadcast(a.shape, shape)
	a = a.WithRank(len(shape))
	if a.examples.exists() && a.shape[a.examples.axis] != shape[a.examples.axis] {
		a = a.whole()
	}
	a.shape = shape
	return a.checked()
}

// Broadcast returns the shape that two have in common.
func Broadcast(a, b tensor.Shape) tensor.Shape {
	if len(a) < len(b) {
		a, b = b, a
	}
	common := append(tensor.Shape{}, a...)
	for i, length := range b {
		axis := len(a) - len(b) + i
		if common[axis] == 1 {
			common[axis] = length
		}
		Require(length == common[axis] || length == 1, "the shapes %v and %v do not broadcast", a, b)
	}
	return common
}

// WithRank puts axes of length 1 first, so that there are at least so many.
func (a Array) WithRank(rank int) Array { return a.Unsqueeze(Axes(0, rank-a.Rank())...) }

// dense returns the array stored as it is seen, except for its examples.
func (a Array) dense() Array { return a.inOrder().filled(Axes(0, a.Rank())) }

// inOrder stores the axes in the order in which they are seen.
func (a Array) inOrder() Array {
	switch {
	case slices.IsSorted(a.order):
	case slices.IsSorted(a.significant()):
		shape := make([]int, a.Rank())
		for axis := range shape {
			shape[axis] = a.storedDim(axis)
		}
		a.data = a.env.reshaped(a.data, shape)
	default:
		places := Inverse(a.order)
		a.data = a.env.one(func(s *ops.Scope, in []ops.Handle) ops.Handle { return ops.Transpose(s, in[0], places...) }, a.data)
	}
	a.order = Axes(0, a.Rank())
	return a
}

// filled stores the whole length of the given axes.
func (a Array) filled(axes []int) Array {
	if !slices.ContainsFunc(axes, a.repeats) {
		return a
	}
	counts := slices.Repeat([]int{1}, a.Rank())
	for place, axis := range a.order {
		if slices.Contains(axes, axis) && a.repeats(axis) {
			counts[place] = a.shape[axis]
		}
	}
	a.data = a.env.one(func(s *ops.Scope, in []ops.Handle) ops.Handle { return ops.Tile(s, in[0], counts...) }, a.data)
	return a
}

// Compacted stores once each axis along which a known array does not change.
func (a Array) Compacted() Array { return a.compacted(Axes(0, a.Rank())) }

// compacted is Compacted for some axes.
func (a Array) compacted(axes []int) Array {
	if !a.IsKnown() || a.Len() == 0 {
		return a
	}
	for _, axis := range axes {
		a.data.known = firstIfAllAlike(a.data.known, slices.Index(a.order, axis))
	}
	return a
}

func firstIfAllAlike(t *tensor.Tensor, axis int) *tensor.Tensor {
	shape := t.Shape()
	if shape[axis] == 1 {
		return t
	}
	size := shape[axis+1:].Len() * t.DType().Size()
	for block := range slices.Chunk(t.Bytes(), shape[axis]*size) {
		if !bytes.Equal(block[size:], block[:len(block)-size]) {
			return t
		}
	}
	runs := shape[axis]
	shape[axis] = 1
	first := must(tensor.Zeros(t.DType(), shape...))
	for i := range shape[:axis].Len() {
		copy(first.Bytes()[i*size:][:size], t.Bytes()[i*runs*size:])
	}
	return first
}

// leader returns the array in whose stored order an op on several should work: the largest, and of those one that has been
// transposed, since that is what later layers want.
func leader(arrays []Array) Array {
	weight := func(a Array) int {
		size := tensor.Shape(pick(a.shape, a.significant())).Len()
		if slices.IsSorted(a.significant()) {
			return size - 1
		}
		return size
	}
	return slices.MaxFunc(arrays, func(a, b Array) int { return cmp.Compare(weight(a), weight(b)) })
}
