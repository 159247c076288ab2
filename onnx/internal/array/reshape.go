package array

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/onnx/internal/file"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// Reshape returns the elements in another shape, of which one length may be -1 for whatever remains.
func (a Array) Reshape(lengths ...int) Array {
	shape := append(tensor.Shape{}, lengths...)
	free := slices.Index(shape, -1)
	if free >= 0 {
		shape[free] = 1
	}
	_, err := shape.Bytes(a.DType())
	switch {
	case err != nil || free < 0:
	case shape.Len() > 0:
		shape[free] = a.Len() / shape.Len()
	default: // as for an empty batch, whose other lengths still tell
		shape[free] = withoutZeros(a.shape).Len() / withoutZeros(shape).Len()
	}
	Require(err == nil && shape.Len() == a.Len(), "the elements of %v do not fit the shape %v", a, tensor.Shape(lengths))
	if shape.Equal(a.shape) {
		return a
	}
	at := a.examplesIn(shape)
	if !at.exists() {
		a = a.whole()
	}
	return a.reshape(shape, at)
}

func withoutZeros(shape tensor.Shape) tensor.Shape {
	return slices.DeleteFunc(slices.Clone(shape), func(length int) bool { return length == 0 })
}

// Merge makes one axis of those from start up to stop.
func (a Array) Merge(start, stop int) Array {
	shape := slices.Concat(a.shape[:start], []int{a.shape[start:stop].Len()}, a.shape[stop:])
	at := a.examples
	switch {
	case at.axis >= stop:
		at.axis -= stop - start - 1
	case at.exists() && at.axis >= start:
		at = placement{start, a.shape[start:at.axis].Len() * at.outer}
	}
	return a.reshape(shape, at)
}

// Cut makes several axes of one. One of their lengths may be -1.
func (a Array) Cut(axis int, lengths ...int) Array {
	axis = a.Axis(axis)
	lengths = a.env.Scalar(tensor.Bool, 0).Expand(a.shape[axis]).Reshape(lengths...).shape
	shape := slices.Concat(a.shape[:axis], lengths, a.shape[axis+1:])
	at := a.examples
	if at.on(axis) {
		return a.Reshape(shape...)
	}
	if at.axis > axis {
		at.axis += len(lengths) - 1
	}
	return a.reshape(shape, at)
}

// Unsqueeze adds axes of length 1, at the given places of the result.
func (a Array) Unsqueeze(axes ...int) Array {
	if len(axes) == 0 {
		return a
	}
	Require(a.Rank()+len(axes) <= file.MaxRank, "a value cannot have more than %d axes", file.MaxRank)
	shape, at := a.Shape(), a.examples
	for _, axis := range slices.Sorted(slices.Values(AxesOf(axes, a.Rank()+len(axes)))) {
		shape = slices.Insert(shape, axis, 1)
		if axis <= at.axis {
			at.axis++
		}
	}
	return a.reshape(shape, at)
}

// Squeeze drops axes of length 1.
func (a Array) Squeeze(axes ...int) Array {
	axes = AxesOf(axes, a.Rank())
	shape, at := tensor.Shape{}, placement{}
	for axis, length := range a.shape {
		if slices.Contains(axes, axis) {
			Require(length == 1, "axis %d of %v cannot be dropped, since its length is not 1", axis, a)
			continue
		}
		if a.examples.on(axis) {
			at = placement{len(shape), a.examples.outer}
		}
		shape = append(shape, length)
	}
	if a.examples.exists() && !at.exists() {
		return a.Reshape(shape...)
	}
	return a.reshape(shape, at)
}

// reshape is Reshape for a caller that knows where the examples go. The axes stay in their stored order as far as they can, so
// it moves no element if those that it merges are neighbours there.
func (a Array) reshape(shape tensor.Shape, at placement) Array {
	result := Array{env: a.env, data: a.data, shape: shape, examples: at}
	if a.Len() == 0 {
		return result.checked()
	}
	runs := runsOf(a.distinctLengths(), result.distinctLengths())
	for _, r := range runs {
		if !r.repeatsIn(a) {
			a = a.filled(r.from)
		}
	}
	slices.SortStableFunc(runs, func(x, y run) int { return cmp.Compare(x.placeIn(a), y.placeIn(a)) })
	var order, stored []int
	result.order = []int{}
	for _, r := range runs {
		order, result.order = append(order, r.from...), append(result.order, r.to...)
		for _, axis := range r.to {
			switch {
			case at.on(axis):
				stored = append(stored, -1)
			case r.repeatsIn(a):
				stored = append(stored, 1)
			default:
				stored = append(stored, shape[axis])
			}
		}
	}
	if wanted := a.Transpose(order...); !slices.IsSorted(wanted.significant()) {
		a = wanted.inOrder()
	}
	result.data = a.env.reshaped(a.data, stored)
	return result.checked()
}

// A run is some consecutive axes of an array, and those of another shape that hold the same elements.
type run struct{ from, to []int }

// runsOf cuts two shapes into the shortest runs. An axis of length 1 joins the run before it, or the first.
func runsOf(from, to []int) (runs []run) {
	for i, j := 0, 0; i < len(from) || j < len(to); {
		var r run
		for have, need, ended := 1, 1, false; !ended; {
			switch isWhole := have == need && have > 1; {
			case i < len(from) && (from[i] == 1 || have <= need && !isWhole):
				r.from, have = append(r.from, i), have*from[i]
				i++
			case j < len(to) && (to[j] == 1 || !isWhole):
				r.to, need = append(r.to, j), need*to[j]
				j++
			default:
				ended = true
			}
		}
		runs = append(runs, r)
	}
	return runs
}

// repeatsIn reports whether all of the run is stored once.
func (r run) repeatsIn(a Array) bool {
	return !slices.ContainsFunc(r.from, func(axis int) bool { return a.storedDim(axis) != 1 })
}

// placeIn returns where the first of the run's axes is stored, of those that are longer than 1.
func (r run) placeIn(a Array) int {
	return slices.IndexFunc(a.order, func(axis int) bool {
		return slices.Contains(r.from, axis) && (a.shape[axis] > 1 || a.examples.on(axis))
	})
}

// distinctLengths returns the shape for two examples if the model sees one, whose axis could not be told from any other of
// length 1.
func (a Array) distinctLengths() []int {
	lengths := a.Shape()
	if a.examples.exists() && a.env.batch.seen == 1 {
		lengths[a.examples.axis] *= 2
	}
	return lengths
}

func (e *Env) reshaped(d data, shape []int) data {
	if d.known != nil {
		return data{known: must(tensor.WrapBytes(d.known.DType(), shape, d.known.Bytes()))}
	}
	return e.one(func(s *ops.Scope, in []ops.Handle) ops.Handle { return ops.Reshape(s, in[0], shape...) }, d)
}
