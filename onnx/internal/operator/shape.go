package operator

import (
	"slices"

	"github.com/lockstep/lockstep/onnx/internal/array"
)

func shapeOperators() []*Operator {
	return []*Operator{
		{Name: "Identity", Inputs: "input", Compute: one(func(_ *Node, in []Array) Array { return in[0] })},
		{Name: "Shape", Inputs: "~data", Attributes: "start end", Compute: one(func(n *Node, in []Array) Array {
			rank := in[0].Rank()
			start, end := bounded(n.Int("start", 0), rank, 0, rank), bounded(n.Int("end", rank), rank, 0, rank)
			return n.Vector(in[0].Measure()[start:max(start, end)])
		})},
		{Name: "Size", Inputs: "~data", Compute: one(func(n *Node, in []Array) Array { return n.Known(in[0].Measure().Len()) })},
		{Name: "Reshape", Inputs: "data #shape", Attributes: "allowzero", Compute: one(func(n *Node, in []Array) Array {
			shape := in[1].Ints()
			for axis, length := range shape {
				if length == 0 && !n.Bool("allowzero", false) {
					shape[axis] = in[0].Dim(axis)
				}
			}
			return in[0].Reshape(shape...)
		})},
		{Name: "Flatten", Inputs: "input", Attributes: "axis", Compute: one(func(n *Node, in []Array) Array {
			x, axis := in[0], n.Int("axis", 1)
			if axis != x.Rank() {
				axis = x.Axis(axis)
			}
			return x.Merge(axis, x.Rank()).Merge(0, axis)
		})},
		{Name: "Squeeze", Inputs: "data #axes?", Attributes: "axes", Compute: one(func(n *Node, in []Array) Array {
			axes := n.list("axes", in[1])
			if axes == nil {
				axes = slices.DeleteFunc(array.Axes(0, in[0].Rank()), func(axis int) bool { return in[0].Dim(axis) != 1 })
			}
			return in[0].Squeeze(axes...)
		})},
		{Name: "Unsqueeze", Inputs: "data #axes?", Attributes: "axes", Compute: one(func(n *Node, in []Array) Array {
			return in[0].Unsqueeze(n.list("axes", in[1])...)
		})},
		{Name: "Transpose", Inputs: "data", Attributes: "perm", Compute: one(func(n *Node, in []Array) Array {
			order := n.Ints("perm")
			if order == nil {
				order = array.Axes(0, in[0].Rank())
				slices.Reverse(order)
			}
			return in[0].Transpose(order...)
		})},
		{Name: "Expand", Inputs: "input #shape", Compute: one(func(_ *Node, in []Array) Array { return in[0].Expand(in[1].Ints()...) })},
		{Name: "Tile", Inputs: "input #repeats", Compute: one(func(_ *Node, in []Array) Array {
			x, repeats := in[0], in[1].Ints()
			require(len(repeats) == x.Rank(), "the counts %v are not one for each axis of %v", repeats, x)
			for axis, count := range repeats {
				x = repeated(x, axis, count).Merge(axis, axis+2)
			}
			return x
		})},
		{Name: "Concat", Inputs: "inputs...", Attributes: "axis", Compute: one(func(n *Node, in []Array) Array {
			require(n.Has("axis"), "its attribute axis is missing")
			return array.Concat(n.Int("axis", 0), in...)
		})},
		{Name: "Split", Inputs: "input #split?", Outputs: Any, Attributes: "axis split num_outputs", Compute: split},
		{Name: "Slice", Inputs: "data #starts? #ends? #axes? #steps?", Attributes: "starts ends axes", Compute: one(slice)},
		{Name: "Pad", Inputs: "data #pads? =constant_value? #axes?", Attributes: "mode pads value", Compute: one(pad)},
		{Name: "CenterCropPad", Inputs: "input_data #shape", Attributes: "axes", Compute: one(func(n *Node, in []Array) Array {
			x, lengths := in[0], in[1].Ints()
			for i, axis := range axesFor(x, n.Ints("axes"), len(lengths)) {
				more := lengths[i] - x.Dim(axis)
				x = x.Pad(axis, more/2, more-more/2, x.Scalar(0))
			}
			return x
		})},
		{Name: "DepthToSpace", Inputs: "input", Attributes: "blocksize mode", Compute: one(func(n *Node, in []Array) Array {
			x, size := images(in[0]), n.Positive("blocksize")
			if n.Choice("mode", "DCR", "CRD") == "DCR" {
				x = x.Cut(1, size, size, -1).Transpose(0, 3, 4, 1, 5, 2)
			} else {
				x = x.Cut(1, -1, size, size).Transpose(0, 1, 4, 2, 5, 3)
			}
			return x.Merge(4, 6).Merge(2, 4)
		})},
		{Name: "SpaceToDepth", Inputs: "input", Attributes: "blocksize", Compute: one(func(n *Node, in []Array) Array {
			size := n.Positive("blocksize")
			return images(in[0]).Cut(3, -1, size).Cut(2, -1, size).Transpose(0, 3, 5, 1, 2, 4).Merge(1, 4)
		})},
	}
}

func images(x Array) Array {
	require(x.Rank() == 4, "its input is %v, and must be [examples, channels, height, width]", x)
	return x
}

// repeated adds an axis along which x does not change.
func repeated(x Array, axis, count int) Array {
	return x.Unsqueeze(axis).Expand(slices.Insert(x.Shape(), axis, count)...)
}

// bounded counts a negative index from the end, and keeps it between two others.
func bounded(index, length, low, high int) int {
	if index < 0 {
		index += length
	}
	return min(max(index, low), high)
}

// axesFor checks the axes to which so many numbers apply. Nil means the first ones.
func axesFor(x Array, axes []int, count int) []int {
	if axes == nil {
		axes = array.Axes(0, count)
	}
	require(len(axes) == count, "it has %d numbers for the axes %v", count, axes)
	return array.AxesOf(axes, x.Rank())
}

func split(n *Node, in []Array) (parts []Array) {
	x, axis, count := in[0], n.Int("axis", 0), len(n.Wanted)
	lengths, total := n.list("split", in[1]), x.Dim(axis)
	require(n.Int("num_outputs", count) == count && (len(lengths) == 0 || len(lengths) == count), "its %d outputs are not one for each part", count)
	start := 0
	for i := range count {
		stop := min(start+(total+count-1)/count, total)
		if len(lengths) > 0 {
			stop = start + lengths[i]
		}
		parts, start = append(parts, x.Range(axis, start, stop)), stop
	}
	require(start == total, "the lengths %v do not add up to that of axis %d of %v", lengths, axis, x)
	return parts
}

func slice(n *Node, in []Array) Array {
	x, starts, ends := in[0], n.list("starts", in[1]), n.list("ends", in[2])
	steps := slices.Repeat([]int{1}, len(starts))
	if !in[4].IsZero() {
		steps = in[4].Ints()
	}
	require(starts != nil && len(ends) == len(starts) && len(steps) == len(starts) && !slices.Contains(steps, 0),
		"the starts %v, ends %v and steps %v must be as many, and no step 0", starts, ends, steps)
	for i, axis := range axesFor(x, n.list("axes", in[3]), len(starts)) {
		length := x.Dim(axis)
		step := min(max(steps[i], -length-1), length+1)
		start := bounded(starts[i], length, 0, length)
		count := (bounded(ends[i], length, 0, length) - start + step - 1) / step
		if step < 0 {
			start = bounded(starts[i], length, 0, length-1)
			count = (start - bounded(ends[i], length, -1, length-1) - step - 1) / -step
		}
		x = x.Slice(axis, start, max(count, 0), step)
	}
	return x
}

func pad(n *Node, in []Array) Array {
	x, pads, value := in[0], n.list("pads", in[1]), in[2]
	if value.IsZero() || value.Len() == 0 {
		value = x.Scalar(n.Float("value", 0))
	}
	axes := n.list("axes", in[3])
	require(len(pads)%2 == 0 && (axes != nil || len(pads) == 2*x.Rank()), "the pads %v are not two for each axis of %v", pads, x)
	mode := n.Choice("mode", "constant", "reflect", "edge", "wrap")
	for i, axis := range axesFor(x, axes, len(pads)/2) {
		before, after := pads[i], pads[len(pads)/2+i]
		if mode == "constant" || max(before, after) <= 0 {
			x = x.Pad(axis, before, after, value)
			continue
		}
		x = x.Pad(axis, min(before, 0), min(after, 0), value)
		x = x.Take(axis, padSources(mode, x.Dim(axis), max(before, 0), max(after, 0)))
	}
	return x
}

// padSources returns where each element of a padded axis comes from.
func padSources(mode string, length, before, after int) (sources []int) {
	require(length > 0, "an empty axis can be padded only with a constant")
	checkTable(3, max(length, before, after))
	period := length
	if mode == "reflect" {
		period = max(2*length-2, 1)
	}
	for i := -before; i < length+after; i++ {
		source := (i%period + period) % period
		switch mode {
		case "edge":
			source = min(max(i, 0), length-1)
		case "reflect":
			source = min(source, period-source)
		}
		sources = append(sources, source)
	}
	return sources
}
