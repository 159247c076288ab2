package ops

import (
	"slices"

	"github.com/lockstep/lockstep/internal/option"
)

// A WindowOption says how the window of a convolution or a pooling slides. Each takes one number, or one for the
// height and one for the width.
type WindowOption func(attrs)

// WithStride sets how far the window moves at a time. The default is 1 for a convolution, and its own size for a pooling.
func WithStride(pixels ...int) WindowOption { return pairOption("stride", pixels) }

// WithPadding sets how far the window may reach past each edge of the images. The default is 0.
func WithPadding(pixels ...int) WindowOption { return pairOption("padding", pixels) }

func pairOption(name string, pixels []int) WindowOption {
	pair := slices.Clone(pixels)
	if len(pair) == 1 {
		pair = append(pair, pair[0])
	}
	return func(a attrs) { a[name] = pair }
}

func sliding(a attrs, options []WindowOption) attrs {
	a["padding"] = []int{0, 0}
	option.Apply(a, options)
	return a
}

// Conv2D correlates images of shape [examples, height, width, channels], padded with zeros, with filters of
// PyTorch's shape [outputs, channels, height, width]. The result has its channels last too.
func Conv2D(s *Scope, images, filters Handle, options ...WindowOption) Handle {
	return apply(s, "Conv2D", sliding(attrs{"stride": []int{1, 1}}, options), images, filters)
}

// MaxPool2D gives the largest element in each window of images whose channels come last. NaN is the largest.
func MaxPool2D(s *Scope, images Handle, height, width int, options ...WindowOption) Handle {
	var results [2]Handle
	s.issue(results[:], "MaxPool2D", pooling(height, width, options), []Handle{images})
	return results[0]
}

// AveragePool2D gives the mean of each window of images whose channels come last. Padding counts as zeros.
func AveragePool2D(s *Scope, images Handle, height, width int, options ...WindowOption) Handle {
	return apply(s, "AveragePool2D", pooling(height, width, options), images)
}

func pooling(height, width int, options []WindowOption) attrs {
	return sliding(attrs{"size": []int{height, width}, "stride": []int{height, width}}, options)
}
