package export

import (
	"errors"
	"maps"
	"math"
	"slices"

	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/tensor"
)

func layerOps() map[string]translation {
	return map[string]translation{
		"MatMul":          one((*writer).matMul),
		"Conv2D":          windowed("Conv", nil),
		"ConvTranspose2D": windowed("ConvTranspose", nil),
		"MaxPool2D":       windowed("MaxPool", nil),
		"AveragePool2D":   windowed("AveragePool", attributes{"count_include_pad": 1}),
		"Resize":          one((*writer).resize),
		"LayerNorm": one(func(w *writer, c call) string {
			return w.with("LayerNormalization", attributes{"epsilon": c.attrs.Float("epsilon")}, c.in...)
		}),
		// Opset 20 has neither of these, so they are spelled out as runtimes look for them.
		"RMSNorm": one(func(w *writer, c call) string {
			dtype := w.typeOf(c.results[0]).DType
			square := w.node("ReduceMean", w.node("Pow", c.in[0], w.scalar(dtype, 2)), w.ints(-1))
			return w.node("Mul", w.node("Div", c.in[0], w.node("Sqrt", w.node("Add", square, w.scalar(dtype, c.attrs.Float("epsilon"))))), c.in[1])
		}),
		"Attention": one((*writer).attention),
		"LSTM":      recurrent("LSTM", 0, 3, 1, 2),
		"GRU":       recurrent("GRU", 1, 0, 2),
	}
}

func (w *writer) matMul(c call) string {
	left, right := c.attrs.Bool("transpose_a"), c.attrs.Bool("transpose_b")
	if result := w.typeOf(c.results[0]); result.Rank() == 2 && result.DType.IsFloat() {
		return w.with("Gemm", attributes{"transA": left, "transB": right}, c.in...)
	}
	in := slices.Clone(c.in)
	for i, transposed := range []bool{left, right} {
		if rank := w.typeOf(c.operands[i]).Rank(); transposed {
			in[i] = w.transpose(in[i], append(array.Axes(0, rank-2), rank-1, rank-2)...)
		}
	}
	return w.node("MatMul", in...)
}

// windowed puts the channels first and back. Runtimes cancel those transposes between layers.
func windowed(kind string, more attributes) translation {
	return one(func(w *writer, c call) string {
		a := attributes{"pads": slices.Repeat(c.attrs.Ints("padding"), 2)}
		maps.Copy(a, more)
		for ours, theirs := range map[string]string{"stride": "strides", "size": "kernel_shape", "dilation": "dilations", "groups": "group", "output_padding": "output_padding"} {
			if c.attrs[ours] != nil {
				a[theirs] = c.attrs[ours]
			}
		}
		in := append([]string{w.transpose(c.in[0], 0, 3, 1, 2)}, c.in[1:]...)
		return w.transpose(w.with(kind, a, in...), 0, 2, 3, 1)
	})
}

func (w *writer) resize(c call) string {
	a := attributes{"mode": c.attrs.Text("mode")}
	switch {
	case a["mode"] == "nearest":
		a["coordinate_transformation_mode"], a["nearest_mode"] = "asymmetric", "floor"
	case c.attrs.Bool("align_corners"):
		a["coordinate_transformation_mode"] = "align_corners"
	}
	return w.with("Resize", a, c.in[0], "", "", w.vector(w.dims(c.results[0])...)) // onnxruntime's optimizer mistakes a list of axes
}

// isTrue reports whether a bool value is plainly true everywhere, as the masks of layers that have none are.
func (w *writer) isTrue(value int) bool {
	switch c := w.makers[value]; c.name {
	case "Fill", "FillLike":
		return c.attrs.Float("value") != 0
	case "Const":
		return !slices.Contains(c.attrs.Tensor("value").Bytes(), 0)
	case "Gather", "Reshape", "Tile":
		return w.isTrue(c.operands[0])
	case "Equal":
		return c.operands[0] == c.operands[1] && w.isZero(c.operands[0])
	}
	return false
}

func (w *writer) isZero(value int) bool {
	c := w.makers[value]
	return c.name == "FillLike" && c.attrs.Float("value") == 0 || c.name == "Sum" && w.isZero(c.operands[0])
}

func (w *writer) attention(c call) string {
	queries, keys, mask := c.operands[0], c.operands[1], c.operands[3]
	dtype, heads := w.typeOf(queries).DType, w.fixed(queries, 2)
	if c.attrs.Float("dropout") > 0 {
		w.err = errors.New("it drops weights even in inference")
	}
	in := slices.Clone(c.in)
	if group := heads / w.fixed(keys, 2); group > 1 {
		var owners []int
		for head := range heads {
			owners = append(owners, head/group)
		}
		in[1], in[2] = w.with("Gather", attributes{"axis": 2}, in[1], w.ints(owners...)), w.with("Gather", attributes{"axis": 2}, in[2], w.ints(owners...))
	}
	scores := w.node("MatMul", w.transpose(in[0], 0, 2, 1, 3), w.transpose(in[1], 0, 2, 3, 1))
	scores = w.node("Mul", scores, w.scalar(dtype, c.attrs.Float("scale")))
	hide := func(visible string) {
		scores = w.node("Add", scores, w.node("Where", visible, w.scalar(dtype, 0), w.scalar(dtype, math.Inf(-1))))
	}
	if c.attrs.Bool("causal") {
		hide(w.with("Trilu", attributes{"upper": 0}, w.node("Expand", w.scalar(tensor.Bool, 1), w.vector(w.dim(queries, 1), w.dim(keys, 1)))))
	}
	masked := !w.isTrue(mask) || w.typeOf(mask).DType != tensor.Bool
	if w.typeOf(mask).DType != tensor.Bool {
		scores = w.node("Add", scores, in[3])
	} else if masked {
		hide(in[3])
	}
	weights := w.node("Softmax", scores)
	if masked { // a query may see no key
		weights = w.node("Where", w.node("IsNaN", weights), w.scalar(dtype, 0), weights)
	}
	return w.transpose(w.node("MatMul", weights, w.transpose(in[2], 0, 2, 1, 3)), 0, 2, 1, 3)
}
