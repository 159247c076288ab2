package operator

import (
	"slices"

	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func indexOperators() []*Operator {
	scatter := one(func(n *Node, in []Array) Array {
		axis := n.Int("axis", 0)
		return scatterElements(n, in[0], axis, fromStart(in[1], in[0].Dim(axis)), in[2])
	})
	return []*Operator{
		{Name: "Gather", Inputs: "data indices", Attributes: "axis", Compute: one(func(n *Node, in []Array) Array {
			x, axis := in[0], n.Int("axis", 0)
			indices := fromStart(in[1], x.Dim(axis))
			if indices.IsKnown() && indices.Rank() == 0 {
				return x.At(axis, indices.Int())
			}
			return x.Gather(axis, indices)
		})},
		{Name: "GatherElements", Inputs: "data indices", Attributes: "axis", Compute: one(func(n *Node, in []Array) Array {
			axis := n.Int("axis", 0)
			return in[0].GatherElements(axis, fromStart(in[1], in[0].Dim(axis)))
		})},
		{Name: "GatherND", Inputs: "data indices", Attributes: "batch_dims", Compute: one(gatherND)},
		{Name: "Scatter", Inputs: "data indices updates", Attributes: "axis", Compute: scatter},
		{Name: "ScatterElements", Inputs: "data indices updates", Attributes: "axis reduction", Compute: scatter},
		{Name: "ScatterND", Inputs: "data indices updates", Attributes: "reduction", Compute: one(scatterND)},
		{Name: "TensorScatter", Inputs: "past_cache update write_indices?", Attributes: "axis mode", Compute: one(tensorScatter)},
		{Name: "OneHot", Inputs: "indices #depth =values", Attributes: "axis", Compute: one(func(n *Node, in []Array) Array {
			depth, values := in[1].Int(), in[2].Reshape(2)
			hot := fromStart(in[0].Cast(tensor.Int64), depth).Unsqueeze(-1).Equal(n.Iota(depth))
			return hot.Where(values.At(0, 1), values.At(0, 0)).MoveAxis(-1, n.Int("axis", -1))
		})},
		{Name: "Trilu", Inputs: "input k?", Attributes: "upper", Compute: one(func(n *Node, in []Array) Array {
			x, k, keeps := in[0], n.Known(0), ops.LessEqual
			if !in[1].IsZero() {
				k = in[1].Item()
			}
			if n.Bool("upper", true) {
				keeps = ops.GreaterEqual
			}
			return diagonals(n, x.Dim(-2), x.Dim(-1)).Binary(keeps, k).Where(x, x.Scalar(0))
		})},
		{Name: "ReverseSequence", Inputs: "input sequence_lens", Attributes: "batch_axis time_axis", Compute: one(func(n *Node, in []Array) Array {
			order := append([]int{n.Int("batch_axis", 1), n.Int("time_axis", 0)}, array.Axes(2, in[0].Rank())...)
			x := in[0].Transpose(order...)
			times, lengths := n.Iota(x.Dim(1)), in[1].Reshape(x.Dim(0), 1)
			sources := times.Less(lengths).Where(lengths.Sub(times).Plus(-1), times)
			return x.GatherElements(1, spread(sources, x.Shape())).Transpose(array.Inverse(array.AxesOf(order, len(order)))...)
		})},
	}
}

// fromStart returns int64 indices of which none counts from the end.
func fromStart(indices Array, length int) Array {
	require(indices.DType().IsInteger(), "the indices are %v, and must be integers", indices)
	indices = indices.Cast(tensor.Int64)
	return indices.Less(indices.Scalar(0)).Where(indices.Plus(float64(length)), indices)
}

// spread repeats x to a shape that begins with its own.
func spread(x Array, shape []int) Array {
	return x.Unsqueeze(array.Axes(x.Rank(), len(shape))...).Expand(shape...)
}

// flatIndices turns the tuples along the last axis of the indices into places among the first of the given axes, merged.
// It also returns how many axes those are.
func flatIndices(n *Node, indices Array, lengths []int) (flat Array, axes int) {
	axes = indices.Dim(-1)
	require(axes <= len(lengths), "the indices are %v, for only %d axes", indices, len(lengths))
	flat = n.Known(0).Expand(indices.Shape()[:indices.Rank()-1]...)
	for axis, length := range lengths[:axes] {
		// The lookup fails for an index out of range, which would otherwise pass for one of the next row.
		checked := n.Iota(length).Gather(0, fromStart(indices.At(-1, axis), length))
		flat = flat.Times(float64(length)).Add(checked)
	}
	return flat, axes
}

func gatherND(n *Node, in []Array) Array {
	x, shared := in[0], n.Int("batch_dims", 0)
	require(0 <= shared && shared < min(x.Rank(), in[1].Rank()), "batch_dims is %d for %v and indices of %v", shared, x, in[1])
	flat, axes := flatIndices(n, in[1], x.Shape()[shared:])
	x = x.Merge(shared, shared+axes)
	if shared == 0 {
		return x.Gather(0, flat)
	}
	rows := flat.Merge(shared, flat.Rank())
	picked := x.GatherElements(shared, spread(rows, slices.Concat(rows.Shape(), x.Shape()[shared+1:])))
	return picked.Cut(shared, flat.Shape()[shared:]...)
}

func scatterND(n *Node, in []Array) Array {
	x, updates := in[0], in[2]
	flat, axes := flatIndices(n, in[1], x.Shape())
	require(updates.Shape().Equal(slices.Concat(flat.Shape(), x.Shape()[axes:])), "the updates are %v, which does not fit %v and indices of %v", updates, x, in[1])
	updates = updates.Merge(0, flat.Rank())
	rows := scatterElements(n, x.Merge(0, axes), 0, spread(flat.Merge(0, flat.Rank()), updates.Shape()), updates)
	return rows.Cut(0, x.Shape()[:axes]...)
}

func scatterElements(n *Node, x Array, axis int, indices, updates Array) Array {
	reduction := n.Choice("reduction", "none", "add", "mul", "max", "min")
	switch reduction {
	case "none":
		return x.Scatter(ops.ScatterElements, axis, indices, updates)
	case "add":
		return x.Scatter(ops.ScatterAddElements, axis, indices, updates)
	}
	combine := map[string]binaryOp{"mul": ops.Mul, "max": ops.Maximum, "min": ops.Minimum}[reduction]
	count := indices.Dim(axis)
	if count == 0 {
		return x
	}
	// Sorted by place, the updates of each are a run, whose last can hold them all.
	indices, order := sorted(indices, axis, count, ops.Ascending)
	totals := scan(updates.GatherElements(axis, order), axis, func(earlier, later Array, distance int) Array {
		together := indices.Range(axis, 0, count-distance).Equal(indices.Range(axis, distance, count))
		return together.Where(earlier.Binary(combine, later), later)
	})
	// Scattering positions, and not values, keeps the gradient from all but the last of a run.
	positions := n.Iota(count).Plus(1).WithRank(x.Rank()).MoveAxis(-1, axis).Expand(indices.Shape()...)
	last := n.Known(0).Expand(x.Shape()...).Scatter(ops.ScatterElements, axis, indices, positions)
	for other := range x.Rank() {
		if other == x.Axis(axis) {
			totals = totals.Pad(other, 1, 0, x.Scalar(0))
		} else {
			totals = totals.Pad(other, 0, x.Dim(other)-totals.Dim(other), x.Scalar(0))
		}
	}
	return last.Equal(n.Known(0)).Where(x, x.Binary(combine, totals.GatherElements(axis, last)))
}

// scan combines each element along an axis with all before it, in rounds that reach twice as far back each time.
func scan(x Array, axis int, combine func(earlier, later Array, distance int) Array) Array {
	length := x.Dim(axis)
	for distance := 1; distance < length; distance *= 2 {
		combined := combine(x.Range(axis, 0, length-distance), x.Range(axis, distance, length), distance)
		x = array.Concat(axis, x.Range(axis, 0, distance), combined)
	}
	return x
}

func tensorScatter(n *Node, in []Array) Array {
	axis := in[0].Axis(n.Int("axis", -2))
	require(axis > 0, "its axis is that of the examples")
	cache, update := in[0].MoveAxis(axis, 1), in[1].MoveAxis(axis, 1)
	places := n.Iota(update.Dim(1)).Unsqueeze(0)
	if !in[2].IsZero() {
		places = places.Add(in[2].Reshape(cache.Dim(0), 1))
	}
	if n.Choice("mode", "linear", "circular") == "circular" {
		places = places.Binary(ops.Remainder, n.Known(cache.Dim(1)))
	}
	return cache.Scatter(ops.ScatterElements, 1, spread(places, update.Shape()), update).MoveAxis(1, axis)
}
