package operator

import (
	"cmp"
	"math"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func resizeOperators() []*Operator {
	return []*Operator{
		{
			Name: "Resize", Inputs: "X #roi? #scales? #sizes?",
			Attributes: "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value keep_aspect_ratio_policy mode nearest_mode",
			Compute: widened(one(func(n *Node, in []Array) Array {
				if n.Opset < 11 {
					return legacyResize(n, in[0], in[1].Floats())
				}
				return resize(n, in[0], floatsOf(in[1]), floatsOf(in[2]), floatsOf(in[3]))
			})),
		},
		{Name: "Upsample", Inputs: "X #scales?", Attributes: "mode scales height_scale width_scale", Compute: widened(one(func(n *Node, in []Array) Array {
			scales := attribute(n.Attributes, "scales", floatsOf(in[1]))
			if n.Has("height_scale") {
				scales = []float64{1, 1, n.Float("height_scale", 1), n.Float("width_scale", 1)}
			}
			return legacyResize(n, in[0], scales)
		}))},
	}
}

func floatsOf(optional Array) []float64 {
	if optional.IsZero() {
		return nil
	}
	return optional.Floats()
}

// legacyResize is the one way that opsets before 11 have.
func legacyResize(n *Node, x Array, scales []float64) Array {
	mode := strings.TrimPrefix(n.Choice("mode", "nearest", "linear", "bilinear"), "bi")
	legacy := *n
	legacy.Attributes = Attributes{"mode": mode, "coordinate_transformation_mode": "asymmetric"}
	return resize(&legacy, x, nil, scales, nil)
}

// A stretch is what a Resize does to one axis.
type stretch struct {
	from, to   int
	extent     float64 // the new length before it was rounded
	start, end float64 // of the region of interest
}

func resize(n *Node, x Array, region, scales, sizes []float64) Array {
	count := len(scales) + len(sizes)
	require((len(scales) == 0) != (len(sizes) == 0), "it needs either scales or sizes")
	require(n.Has("axes") || count == x.Rank(), "it has %d scales or sizes for %v", count, x)
	axes := axesFor(x, n.Ints("axes"), count)
	for i, size := range sizes {
		scales = append(scales, size/float64(x.Dim(axes[i])))
	}
	policy := n.Choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
	y := x
	if x.DType().IsInteger() && n.Choice("mode", "nearest", "linear", "cubic") != "nearest" {
		y = x.Cast(tensor.Float64)
	}
	for i, axis := range axes {
		from := float64(x.Dim(axis))
		extent, round := from*scales[i], math.Floor
		switch {
		case len(sizes) == 0: // 0.7 is a little less as a float32, and must still make 7 of 10
			round = func(extent float64) float64 { return math.Floor(float64(float32(extent))) }
		case policy == "stretch":
			extent = sizes[i]
		case policy == "not_larger":
			extent, round = from*slices.Min(scales), math.Round
		default:
			extent, round = from*slices.Max(scales), math.Round
		}
		require(extent >= 0 && extent <= maxTable && (from > 0 || extent == 0), "axis %d of %v cannot get a length of %v", axis, x, extent)
		st := stretch{from: x.Dim(axis), to: int(round(extent)), extent: extent, end: 1}
		if len(region) == 2*count && transformation(n) == "tf_crop_and_resize" {
			st.start, st.end = region[i], region[count+i]
		}
		if extent != from || st.start != 0 || st.end != 1 {
			y = st.apply(n, y, axis)
		}
	}
	if y.DType() != x.DType() {
		y = y.Unary(ops.Round).Cast(x.DType())
	}
	return y
}

// PyTorchAlignCorners is what PyTorch and onnxruntime mean by align_corners. ONNX's own cases align the length before it is rounded.
const PyTorchAlignCorners = "pytorch_align_corners"

func transformation(n *Node) string {
	return n.Choice("coordinate_transformation_mode",
		"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize",
		PyTorchAlignCorners)
}

// source returns where in the input an element of the output lies.
func (st stretch) source(transformation string, index int) float64 {
	i, from := float64(index), float64(st.from)
	centre := (i+0.5)*from/st.extent - 0.5
	switch transformation {
	case "half_pixel_symmetric":
		return centre + float64(from/2*(1-float64(st.to)/st.extent))
	case "pytorch_half_pixel":
		if st.to == 1 {
			return 0
		}
	case "asymmetric":
		return i * from / st.extent
	case "tf_half_pixel_for_nn":
		return centre + 0.5
	case "align_corners":
		if st.to == 1 {
			return 0
		}
		return i * (from - 1) / (st.extent - 1)
	case PyTorchAlignCorners:
		return i * (from - 1) / float64(max(st.to-1, 1))
	case "tf_crop_and_resize":
		if st.extent == 1 {
			return (st.start + st.end) * (from - 1) / 2
		}
		return float64(st.start*(from-1)) + i*(st.end-st.start)*(from-1)/(st.extent-1)
	}
	return centre
}

func (st stretch) apply(n *Node, x Array, axis int) Array {
	alongAxis := func(values any) Array { return n.Known(values).Unsqueeze(array.Axes(1, x.Rank()-axis)...) }
	sources, inside, how := make([]float64, st.to), make([]bool, st.to), transformation(n)
	for i := range sources {
		source := st.source(how, i)
		require(math.Abs(source) < 1<<53, "its region of interest is not finite")
		sources[i], inside[i] = source, how != "tf_crop_and_resize" || 0 <= source && source <= float64(st.from-1)
	}
	var y Array
	if mode := n.Choice("mode", "nearest", "linear", "cubic"); mode == "nearest" {
		y = x.Take(axis, st.nearest(n, sources))
	} else {
		var terms []Array
		indices, weights := st.taps(n, mode, sources)
		for tap := range indices {
			terms = append(terms, x.Take(axis, indices[tap]).Mul(alongAxis(weights[tap]).Cast(x.DType())))
		}
		y = fold(ops.Add, terms)
	}
	if !slices.Contains(inside, false) {
		return y
	}
	return alongAxis(inside).Where(y, y.Scalar(n.Float("extrapolation_value", 0)))
}

func (st stretch) within(index int) int { return min(max(index, 0), st.from-1) }

func (st stretch) nearest(n *Node, sources []float64) (indices []int) {
	round := map[string]func(float64) float64{
		"round_prefer_floor": func(x float64) float64 { return math.Ceil(x - 0.5) },
		"round_prefer_ceil":  func(x float64) float64 { return math.Floor(x + 0.5) },
		"floor":              math.Floor,
		"ceil":               math.Ceil,
	}[st.rounding(n)]
	for _, source := range sources {
		// A scale such as 1.2 is a little more as a float32, which must not move a source off a whole number.
		indices = append(indices, st.within(int(round(float64(float32(source))))))
	}
	return indices
}

func (st stretch) rounding(n *Node) string {
	switch {
	case n.Opset >= 11:
		return n.Choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
	case st.extent < float64(st.from): // older opsets leave this open, and onnxruntime rounds up
		return "ceil"
	}
	return "floor"
}

// taps returns, for each tap of the filter, which element each source takes, and its weight.
func (st stretch) taps(n *Node, mode string, sources []float64) (indices [][]int, weights [][]float64) {
	filter, radius := func(d float64) float64 { return max(1-d, 0) }, 1.0
	if mode == "cubic" {
		filter, radius = keys(n.Float("cubic_coeff_a", -0.75)), 2
	}
	width := 1.0
	if n.Bool("antialias", false) && st.to > 0 {
		width = max(float64(st.from)/st.extent, 1)
	}
	reach := int(math.Ceil(radius * width))
	require(reach <= maxWindow, "it shrinks an axis %v times, which is more than it can smooth", width)
	checkTable(2*reach, len(sources))
	totals := make([]float64, len(sources))
	for offset := 1 - reach; offset <= reach; offset++ {
		index, weight := make([]int, len(sources)), make([]float64, len(sources))
		for i, source := range sources {
			at := int(math.Floor(source)) + offset
			index[i] = st.within(at)
			if at == index[i] || !n.Bool("exclude_outside", false) {
				weight[i] = filter(math.Abs(float64(at)-source) / width)
			}
			totals[i] += weight[i]
		}
		indices, weights = append(indices, index), append(weights, weight)
	}
	for _, weight := range weights {
		for i := range weight {
			weight[i] /= cmp.Or(totals[i], 1)
		}
	}
	return indices, weights
}

// keys returns the cubic filter of Keys, by distance. The conversions keep arm64 from fusing, so the bits are the same there.
func keys(a float64) func(float64) float64 {
	return func(d float64) float64 {
		switch {
		case d <= 1:
			return float64((float64((a+2)*d)-(a+3))*d*d) + 1
		case d < 2:
			return a * (d - 1) * (d - 2) * (d - 2)
		}
		return 0
	}
}
