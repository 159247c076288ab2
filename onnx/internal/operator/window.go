package operator

import (
	"slices"
	"strings"

	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/ops"
)

// A window says how a convolution or a pooling slides along one axis.
type window struct {
	size, stride, dilation int
	before, after          int // the padding
	length, places         int // of the input, and of the output
}

// extent counts the positions from the first tap to the last.
func (w window) extent() int { return (w.size-1)*w.dilation + 1 }

// overhang is how far the last window reaches past the end of the input. With ceil_mode that may exceed the padding.
func (w window) overhang() int { return (w.places-1)*w.stride + w.extent() - w.before - w.length }

// tap returns the position in the input of one tap of one window, which may lie in the padding.
func (w window) tap(place, tap int) int { return place*w.stride + tap*w.dilation - w.before }

// maxWindow bounds the size, the stride, the dilation and the padding, as the ops do.
const maxWindow = 1 << 15

// windowsOf reads the attributes of a window for an input with the given lengths. It leaves the places unset.
func windowsOf(n *Node, lengths, sizes []int) []window {
	rank := len(lengths)
	require(1 <= rank && rank <= 3, "its input has %d axes besides the examples and the channels, and must have from 1 to 3", rank)
	each := func(name string, values []int, count, least int) []int {
		if len(values) == 0 && name != "kernel_shape" {
			return slices.Repeat([]int{least}, count)
		}
		require(len(values) == count && slices.Min(values) >= least && slices.Max(values) <= maxWindow, "%s is %v, and must be %d numbers from %d to %d", name, values, count, least, maxWindow)
		return values
	}
	sizes = each("kernel_shape", sizes, rank, 1)
	require(!n.Has("kernel_shape") || slices.Equal(n.Ints("kernel_shape"), sizes), "kernel_shape is %v, but the filters are %v", n.Ints("kernel_shape"), sizes)
	strides, dilations, pads := each("strides", n.Ints("strides"), rank, 1), each("dilations", n.Ints("dilations"), rank, 1), each("pads", n.Ints("pads"), 2*rank, 0)
	windows := make([]window, rank)
	for i := range windows {
		windows[i] = window{size: sizes[i], stride: strides[i], dilation: dilations[i], before: pads[i], after: pads[rank+i], length: lengths[i]}
	}
	return windows
}

func autoPad(n *Node) string {
	if attribute(n.Attributes, "auto_pad", "") == "" {
		return "NOTSET"
	}
	return n.Choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
}

// divide shares some padding between the two ends. The odd one goes after if upper is set.
func (w *window) divide(total int, upper bool) {
	w.before, w.after = total>>1, total-total>>1
	if !upper {
		w.before, w.after = w.after, w.before
	}
}

// slide is windowsOf with the padding and the places worked out.
func slide(n *Node, lengths, sizes []int) []window {
	windows, mode := windowsOf(n, lengths, sizes), autoPad(n)
	for i := range windows {
		w := &windows[i]
		switch mode {
		case "VALID":
			w.before, w.after = 0, 0
		case "SAME_UPPER", "SAME_LOWER":
			w.divide(max((w.length-1)/w.stride*w.stride+w.extent()-w.length, 0), mode == "SAME_UPPER")
		}
		room := w.before + w.length + w.after - w.extent()
		if n.Bool("ceil_mode", false) && mode == "NOTSET" {
			room = min(room+w.stride-1, w.before+w.length-1) // no window begins after the input
		}
		require(room >= 0 && w.length > 0, "a window of %v does not fit an input of %v with its padding", sizes, lengths)
		w.places = room/w.stride + 1
	}
	return windows
}

// spatial returns the lengths after those of the examples and the channels.
func spatial(x Array) []int { return x.Shape()[min(2, x.Rank()):] }

// field returns one number of each window. For a single window, it puts another before it, for a height of 1.
func field(windows []window, height int, of func(window) int) []int {
	if len(windows) == 1 {
		return []int{height, of(windows[0])}
	}
	return []int{of(windows[0]), of(windows[1])}
}

// sliding returns the options of one or two windows whose padding is the same at both ends.
func sliding(windows []window) []ops.WindowOption {
	return []ops.WindowOption{
		ops.WithStride(field(windows, 1, func(w window) int { return w.stride })...),
		ops.WithPadding(field(windows, 0, func(w window) int { return w.before })...),
	}
}

// asImages applies an op on images whose channels come last to sequences or images whose channels come first. The result
// stays stored as the op leaves it, so that the next layer finds it so.
func asImages(x Array, op func(s *ops.Scope, in []ops.Handle) ops.Handle, others ...Array) Array {
	if x.Rank() == 3 {
		return asImages(x.Unsqueeze(2), op, others...).Squeeze(2)
	}
	signature := "n" + strings.Repeat(",", len(others)) + "->n"
	return array.One(signature, op, append([]Array{x.MoveAxis(1, -1)}, others...)...).MoveAxis(-1, 1)
}
