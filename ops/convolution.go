package ops

import (
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
)

// Conv2D correlates images of shape [examples, height, width, channels], padded with zeros, with filters of
// PyTorch's shape [outputs, channels/groups, height, width]. The result has its channels last too.
func Conv2D(s *Scope, images, filters Handle, options ...WindowOption) Handle {
	a := sliding(attrs{"stride": []int{1, 1}}, options)
	if a["output_padding"] != nil {
		return s.Fail("Conv2D", invalid.Argument("only a transposed convolution has an output_padding; leave out ops.WithOutputPadding"))
	}
	return apply(s, "Conv2D", a, images, filters)
}

// ConvTranspose2D is the transpose of [Conv2D]: each pixel adds a multiple of the filters to a window of the result, so a
// stride enlarges the images, and padding crops them. The filters have PyTorch's shape [channels, outputs/groups, height, width].
func ConvTranspose2D(s *Scope, images, filters Handle, options ...WindowOption) Handle {
	a := sliding(attrs{"stride": []int{1, 1}, "dilation": []int{1, 1}, "groups": 1, "output_padding": []int{0, 0}}, options)
	stride, dilation, more := a.Ints("stride"), a.Ints("dilation"), slices.Clone(a.Ints("output_padding"))
	// The op takes less output padding than a stride. Each whole stride of it is what a pixel of zeros would add.
	for i := range min(len(stride), len(dilation), len(more), 2) {
		if 0 < stride[i] && stride[i] <= more[i] && more[i] < dilation[i] {
			images = Pad(s, images, 1+i, 0, more[i]/stride[i])
			more[i] %= stride[i]
		}
	}
	a["output_padding"] = more
	return apply(s, "ConvTranspose2D", a, images, filters)
}

// Conv1D is [Conv2D] for sequences of shape [examples, length, channels], and filters of shape [outputs, channels/groups, size].
func Conv1D(s *Scope, sequences, filters Handle, options ...WindowOption) Handle {
	if err := checkLength(sequences, filters, options); err != nil {
		return s.Fail("Conv1D", err)
	}
	return asOneRow(s, "Conv1D", Conv2D, sequences, filters, options)
}

// checkLength refuses sequences that are shorter than the window, which Conv2D would take for images. It leaves the rest to that.
func checkLength(sequences, filters Handle, options []WindowOption) error {
	a := sliding(attrs{"dilation": []int{1, 1}}, options)
	dilation, padding, x, f := a.Ints("dilation"), a.Ints("padding"), sequences.Type().Shape(), filters.Type().Shape()
	if len(x) != 3 || len(f) != 3 || x[1] < 0 || len(dilation) != 2 || len(padding) != 2 || padding[1] < 0 {
		return nil
	}
	if window := (f[2]-1)*dilation[1] + 1; window > x[1]+2*padding[1] {
		return invalid.Argument("a window of %d does not fit sequences of shape %v with padding %d; pad more or make the window smaller, "+
			"and see that the channels come last", window, x, padding[1])
	}
	return nil
}

// ConvTranspose1D is [ConvTranspose2D] for sequences of shape [examples, length, channels], and filters of shape
// [channels, outputs/groups, size].
func ConvTranspose1D(s *Scope, sequences, filters Handle, options ...WindowOption) Handle {
	return asOneRow(s, "ConvTranspose1D", ConvTranspose2D, sequences, filters, options)
}

// asOneRow convolves sequences as images with a height of 1.
func asOneRow(s *Scope, name string, convolve func(*Scope, Handle, Handle, ...WindowOption) Handle, x, filters Handle, options []WindowOption) Handle {
	if x.Err() == nil && filters.Err() == nil && (len(x.Type().Shape()) != 3 || len(filters.Type().Shape()) != 3) {
		return s.Fail(name, invalid.Argument("the sequences are %v and the filters %v; each needs 3 axes, and the sequences must be [examples, length, channels]",
			x.Type(), filters.Type()))
	}
	given := sliding(attrs{}, options)
	for _, flat := range []struct {
		attr   string
		height int // which is also the least value
	}{{"stride", 1}, {"padding", 0}, {"dilation", 1}, {"output_padding", 0}} {
		pair, set := given[flat.attr].([]int)
		if !set {
			continue
		}
		if len(pair) != 2 || pair[0] != pair[1] {
			return s.Fail(name, invalid.Argument("%s is %v; in one dimension it is one number", flat.attr, pair))
		}
		if pair[1] < flat.height {
			return s.Fail(name, invalid.Argument("%s is %d; it must be at least %d", flat.attr, pair[1], flat.height))
		}
		options = append(slices.Clip(options), pairOption(flat.attr, []int{flat.height, pair[1]}))
	}
	return withoutHeight(s, convolve(s, ExpandDims(s, x, 1), ExpandDims(s, filters, 2), options...))
}

// withoutHeight drops axis 1, of length 1. A reshape costs nothing, but cannot be written if the replicas' lengths differ.
func withoutHeight(s *Scope, images Handle) Handle {
	if length, channels := images.Dim(2), images.Dim(3); length > 0 && channels > 0 {
		return Reshape(s, images, -1, length, channels)
	}
	return Sum(s, images, 1)
}
