package operator

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func poolOperators() []*Operator {
	const attributes = "auto_pad ceil_mode dilations kernel_shape pads strides"
	global := func(name, attributes string, reduce func(n *Node, x Array, axes []int) Array) *Operator {
		return function(name, attributes, func(n *Node, x Array) Array { return reduce(n, x, array.Axes(2, x.Rank())) })
	}
	return []*Operator{
		{Name: "MaxPool", Inputs: "X", Outputs: 2, Attributes: attributes + " storage_order", Compute: maxPool},
		function("AveragePool", attributes+" count_include_pad", averagePool),
		function("LpPool", attributes+" p", func(n *Node, x Array) Array {
			windows := poolWindows(n, x)
			return norm(x, n.Int("p", 2), func(x Array) Array { return windowMeans(x, windows).Times(float64(taps(windows))) })
		}),
		global("GlobalAveragePool", "", func(_ *Node, x Array, axes []int) Array { return mean(x, axes...) }),
		global("GlobalMaxPool", "", func(_ *Node, x Array, axes []int) Array { return x.Reduce(ops.Max, axes...) }),
		global("GlobalLpPool", "p", func(n *Node, x Array, axes []int) Array {
			return norm(x, n.Int("p", 2), func(x Array) Array { return x.Reduce(ops.Sum, axes...) })
		}),
		{Name: "MaxUnpool", Inputs: "X I #output_shape?", Attributes: "kernel_shape pads strides", Compute: one(maxUnpool)},
	}
}

func norm(x Array, p int, sum func(Array) Array) Array {
	require(p >= 1, "its attribute p is %d, and must be at least 1", p)
	return power(sum(power(x.Unary(ops.Abs), x.Scalar(float64(p)))), x.Scalar(1/float64(p)))
}

func poolWindows(n *Node, x Array) []window { return slide(n, spatial(x), n.Ints("kernel_shape")) }

func taps(windows []window) int {
	count := 1
	for _, w := range windows {
		count *= w.size
	}
	return count
}

type poolOp = func(s *ops.Scope, images ops.Handle, height, width int, options ...ops.WindowOption) ops.Handle

// pool reduces each window, with a value for what lies outside the input.
func pool(x Array, windows []window, outside float64, op poolOp, reduce reducer) Array {
	dilated := slices.ContainsFunc(windows, func(w window) bool { return w.dilation > 1 })
	if dilated || len(windows) == 3 || !x.DType().IsFloat() {
		for i, w := range windows { // both reductions can take one axis after another
			positions, padding := tapPositions(windows[i : i+1])
			x = x.Pad(2+i, 0, padding+1-w.length, x.Scalar(outside)).Take(2+i, positions).Cut(2+i, w.places, w.size)
			x = reduce(x, 3+i).Squeeze(3 + i)
		}
		return x
	}
	windows = slices.Clone(windows)
	for i, w := range windows {
		if w.before > min(w.size/2, w.length) || w.overhang() > w.before || w.overhang() <= w.before-w.stride {
			x = x.Pad(2+i, w.before, max(w.overhang(), 0), x.Scalar(outside))
			x = x.Range(2+i, 0, w.before+w.length+w.overhang())
			windows[i].before = 0
		}
	}
	size := field(windows, 1, func(w window) int { return w.size })
	return asImages(x, func(s *ops.Scope, in []ops.Handle) ops.Handle {
		return op(s, in[0], size[0], size[1], sliding(windows)...)
	})
}

// tapPositions lists, window by window, where each tap lies among the input's positions, counted row by row. A tap in the
// padding has the position after them all, which is returned too.
func tapPositions(windows []window) (positions []int, padding int) {
	var places, sizes, lengths tensor.Shape
	for _, w := range windows {
		places, sizes, lengths = append(places, w.places), append(sizes, w.size), append(lengths, w.length)
	}
	checkTable(slices.Concat(places, sizes)...)
	checkTable(lengths...)
	for i := range places.Len() * sizes.Len() {
		place, tap := i/sizes.Len(), i%sizes.Len()
		position, stride := 0, 1
		for _, w := range slices.Backward(windows) {
			at := w.tap(place%w.places, tap%w.size)
			if at < 0 || at >= w.length {
				position = lengths.Len()
				break
			}
			position, stride = position+at*stride, stride*w.length
			place, tap = place/w.places, tap/w.size
		}
		positions = append(positions, position)
	}
	return positions, lengths.Len()
}

func windowMeans(x Array, windows []window) Array {
	return pool(x, windows, 0, ops.AveragePool2D, mean)
}

func averagePool(n *Node, x Array) Array {
	windows := poolWindows(n, x)
	y, correction := windowMeans(x, windows), x.Scalar(1)
	for i, w := range windows {
		low, high := 0, w.length
		if n.Bool("count_include_pad", false) {
			low, high = -w.before, w.length+w.after
		}
		if w.tap(0, 0) >= low && w.length+w.overhang() <= high {
			continue
		}
		checkTable(w.places, w.size)
		factors := make([]float64, w.places)
		for place := range factors {
			count := 0
			for tap := range w.size {
				if at := w.tap(place, tap); low <= at && at < high {
					count++
				}
			}
			factors[place] = float64(w.size) / float64(count)
		}
		correction = correction.Mul(n.Known(factors).Cast(x.DType()).Unsqueeze(array.Axes(1, len(windows)-i)...))
	}
	if correction.Is(1) {
		return y
	}
	return y.Mul(correction)
}

func maxPool(n *Node, in []Array) []Array {
	x := in[0]
	windows := poolWindows(n, x)
	y := pool(x, windows, math.Inf(-1), ops.MaxPool2D, by(ops.Max))
	if !n.Wants(1) {
		return []Array{y}
	}
	positions, padding := tapPositions(windows)
	candidates := x.Merge(2, x.Rank()).Pad(2, 0, 1, x.Scalar(math.Inf(-1))).Take(2, positions).Cut(2, -1, taps(windows))
	// Of the taps that hold the maximum, the first has the lowest position, and the padding the highest.
	holds := candidates.Less(y.Merge(2, y.Rank()).Unsqueeze(3)).Unary(ops.Not)
	if y.DType().IsFloat() { // nothing is less than a NaN
		isNaN := func(x Array) Array { return x.Binary(ops.NotEqual, x) }
		holds = isNaN(y.Merge(2, y.Rank()).Unsqueeze(3)).Where(isNaN(candidates), holds)
	}
	chosen := holds.Where(n.Vector(positions).Cut(0, -1, taps(windows)), n.Known(padding)).Reduce(ops.Min, 3).Squeeze(3)
	if n.Bool("storage_order", false) {
		reversed := slices.Clone(spatial(x))
		order := array.Axes(0, len(reversed))
		slices.Reverse(reversed)
		slices.Reverse(order)
		chosen = n.Iota(padding).Reshape(reversed...).Transpose(order...).Reshape(-1).Gather(0, chosen)
	}
	return []Array{y, chosen.Add(planeStarts(n, x, padding)).Cut(2, spatial(y)...)}
}

// planeStarts returns where each channel of each example begins among all the elements, if each has so many.
func planeStarts(n *Node, x Array, size int) Array {
	return n.Iota(x.Dim(0)*x.Dim(1)).Times(float64(size)).Reshape(x.Dim(0), x.Dim(1), 1)
}

func maxUnpool(n *Node, in []Array) Array {
	x := in[0]
	var lengths tensor.Shape
	for _, w := range windowsOf(n, spatial(x), n.Ints("kernel_shape")) {
		lengths = append(lengths, (w.length-1)*w.stride+w.size-w.before-w.after)
	}
	require(in[1].Shape().Equal(x.Shape()), "the indices are %v, and must have the shape of %v", in[1], x)
	zeros := x.Scalar(0).Expand(slices.Concat(x.Shape()[:2], lengths)...).Merge(2, x.Rank())
	places := in[1].Merge(2, x.Rank()).Sub(planeStarts(n, x, lengths.Len()))
	y := zeros.Scatter(ops.ScatterElements, 2, places, x.Merge(2, x.Rank())).Cut(2, lengths...)
	if !in[2].IsZero() && !y.Shape().Equal(in[2].Ints()) {
		array.Check(tensor.Errorf(tensor.Unimplemented, "output_shape is %v and not %v, and ONNX and onnxruntime disagree on which the indices refer to; "+
			"pad the input of the pooling to a length that its windows fill", tensor.Shape(in[2].Ints()), y.Shape()))
	}
	return y
}
