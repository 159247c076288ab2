package operator

import (
	"slices"

	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func convolutionOperators() []*Operator {
	const attributes = "auto_pad dilations group kernel_shape pads strides"
	return []*Operator{
		{Name: "Conv", Inputs: "X W B?", Attributes: attributes, Compute: widened(one(func(n *Node, in []Array) Array {
			x, filters := in[0], in[1]
			return biased(convolve(x, filters, slide(n, spatial(x), spatial(filters)), n.Int("group", 1)), in[2])
		}))},
		{Name: "ConvTranspose", Inputs: "X W B?", Attributes: attributes + " output_padding output_shape", Compute: widened(one(func(n *Node, in []Array) Array {
			x, filters := in[0], in[1]
			return biased(convolveTransposed(n, x, filters, transposedWindows(n, x, filters)), in[2])
		}))},
		{Name: "CausalConvWithState", Inputs: "input weight bias? past_state?", Outputs: 2, Attributes: "activation", Compute: widened(causalConvolution)},
		{Name: "Col2Im", Inputs: "input #image_shape #block_shape", Attributes: "dilations pads strides", Compute: one(func(n *Node, in []Array) Array {
			lengths, sizes := in[1].Ints(), in[2].Ints()
			windows := slide(n, lengths, sizes)
			columns := in[0].Cut(1, -1, tensor.Shape(sizes).Len()).MoveAxis(2, 3).Merge(2, 4)
			require(columns.Rank() == 3, "its input is %v, and must have 3 axes", in[0])
			positions, padding := tapPositions(windows)
			sums := columns.Scalar(0).Expand(columns.Dim(0), columns.Dim(1), padding+1)
			sums = sums.Scatter(ops.ScatterAddElements, 2, n.Vector(positions).Expand(columns.Shape()...), columns)
			return sums.Range(2, 0, padding).Cut(2, lengths...)
		})},
	}
}

// perChannel shapes a vector so that it goes along axis 1 of x.
func perChannel(vector, x Array) Array {
	require(vector.Rank() == 1 && vector.Dim(0) == x.Dim(1), "an input is %v, and must have one number for each channel of %v", vector, x)
	return vector.Unsqueeze(array.Axes(1, x.Rank()-1)...)
}

func biased(x, bias Array) Array {
	if bias.IsZero() {
		return x
	}
	return x.Add(perChannel(bias, x))
}

func filterOptions(windows []window, groups int) []ops.WindowOption {
	return append(sliding(windows), ops.WithGroups(groups), ops.WithDilation(field(windows, 1, func(w window) int { return w.dilation })...))
}

func planar(filters Array) Array {
	if filters.Rank() == 3 {
		return filters.Unsqueeze(2)
	}
	return filters
}

// planes makes each plane of a volume an example of its own, and returns the way back.
func planes(volumes Array) (_ Array, back func(Array) Array) {
	return volumes.MoveAxis(2, 1).Merge(0, 2), func(y Array) Array { return y.Cut(0, volumes.Dim(0), volumes.Dim(2)).MoveAxis(1, 2) }
}

func convolve(x, filters Array, windows []window, groups int) Array {
	windows = slices.Clone(windows)
	for i, w := range windows {
		if w.before != w.after || w.before > w.extent() || len(windows) == 3 && i == 0 {
			x = x.Pad(2+i, w.before, w.after, x.Scalar(0))
			windows[i].before, windows[i].after = 0, 0
		}
	}
	if len(windows) < 3 {
		return asImages(x, func(s *ops.Scope, in []ops.Handle) ops.Handle {
			return ops.Conv2D(s, in[0], in[1], filterOptions(windows, groups)...)
		}, planar(filters))
	}
	var terms []Array
	for tap, depth := 0, windows[0]; tap < depth.size; tap++ {
		images, back := planes(x.Slice(2, depth.tap(0, tap), depth.places, depth.stride))
		terms = append(terms, back(convolve(images, filters.At(2, tap), windows[1:], groups)))
	}
	return fold(ops.Add, terms)
}

// transposedWindows returns those of the convolution that a ConvTranspose undoes, so the lengths are those of its output.
func transposedWindows(n *Node, x, filters Array) []window {
	windows, mode := windowsOf(n, spatial(x), spatial(filters)), autoPad(n)
	more, wanted := n.Ints("output_padding"), n.Ints("output_shape")
	if len(wanted) == x.Rank() {
		wanted = wanted[2:]
	}
	require((len(more) == 0 || len(more) == len(windows)) && (len(wanted) == 0 || len(wanted) == len(windows)),
		"output_padding %v and output_shape %v must have a number for each of %d axes", more, wanted, len(windows))
	for i := range windows {
		w := &windows[i]
		w.places = w.length
		full := (w.places-1)*w.stride + w.extent()
		if len(more) > 0 {
			full += more[i]
		}
		switch {
		case len(wanted) > 0 && wanted[i] > full:
			w.before, w.after = 0, full-wanted[i]
		case len(wanted) > 0:
			w.divide(full-wanted[i], mode == "SAME_UPPER")
		case mode == "VALID":
			w.before, w.after = 0, 0
		case mode != "NOTSET":
			w.divide(full-w.places*w.stride, mode == "SAME_UPPER")
		}
		w.length = full - w.before - w.after
		require(w.length > 0 && w.places > 0, "its padding leaves nothing of %v", x)
	}
	return windows
}

func convolveTransposed(n *Node, x, filters Array, windows []window) Array {
	if len(windows) == 3 {
		depth := windows[0]
		images, back := planes(x)
		var terms []Array
		for tap := range depth.size {
			y := back(convolveTransposed(n, images, filters.At(2, tap), windows[1:]))
			y = y.Unsqueeze(3).Pad(3, 0, depth.stride-1, y.Scalar(0)).Merge(2, 4)
			before := depth.tap(0, tap)
			y = y.Pad(2, max(before, 0), max(depth.length-before-y.Dim(2), 0), y.Scalar(0))
			terms = append(terms, y.Range(2, max(-before, 0), max(-before, 0)+depth.length))
		}
		return fold(ops.Add, terms)
	}
	// The op crops both ends alike, and the rest is done after it.
	even := slices.Clone(windows)
	for i, w := range windows {
		even[i].before = max(min(w.before, w.overhang(), w.extent()), 0)
	}
	y := asImages(x, func(s *ops.Scope, in []ops.Handle) ops.Handle {
		return ops.ConvTranspose2D(s, in[0], in[1], filterOptions(even, n.Int("group", 1))...)
	}, planar(filters))
	for i, w := range windows {
		y = y.Pad(2+i, 0, max(even[i].before-w.overhang(), 0), y.Scalar(0))
		y = y.Pad(2+i, even[i].before-w.before, min(even[i].before-w.overhang(), 0), y.Scalar(0))
	}
	return y
}

func causalConvolution(n *Node, in []Array) []Array {
	x, filters, past := in[0], in[1], in[3]
	require(x.Rank() == 3 && filters.Rank() == 3, "its input is %v and its weight %v; each must have 3 axes", x, filters)
	kept := filters.Dim(2) - 1
	if past.IsZero() {
		past = x.Scalar(0).Expand(x.Dim(0), x.Dim(1), kept)
	}
	require(past.Dim(-1) == kept, "its past state is %v, and must have %d positions", past, kept)
	all := array.Concat(2, past, x)
	y := biased(convolve(all, filters, slide(n, spatial(all), spatial(filters)), x.Dim(1)), in[2])
	if n.Choice("activation", "none", "silu", "swish") != "none" {
		y = y.Unary(ops.SiLU)
	}
	return []Array{y, all.Range(2, x.Dim(2), x.Dim(2)+kept)}
}
