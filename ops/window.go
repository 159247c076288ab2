package ops

import (
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
)

// A WindowOption says how the window of a convolution or a pooling slides. Those of pixels take one number,
// or in two dimensions one for the height and one for the width.
type WindowOption func(attrs)

// WithStride sets how far the window moves at a time. The default is 1 for a convolution, and its own size for a pooling.
func WithStride(pixels ...int) WindowOption { return pairOption("stride", pixels) }

// WithPadding sets how far the window may reach past each edge of the images. The default is 0.
func WithPadding(pixels ...int) WindowOption { return pairOption("padding", pixels) }

// WithDilation sets the spacing between the elements of a convolution's filters. The default is 1.
func WithDilation(pixels ...int) WindowOption { return pairOption("dilation", pixels) }

// WithGroups divides the input and output channels of a convolution into groups of equal size. Each group of outputs sees only
// its own group of inputs. With a group for each input channel, the convolution is depthwise. The default is 1.
func WithGroups(groups int) WindowOption { return func(a attrs) { a["groups"] = groups } }

// WithOutputPadding adds rows and columns to the end of a transposed convolution's result. With a stride, images of several
// sizes convolve to one size, and this chooses among them. It must be less than the stride or the dilation. The default is 0.
func WithOutputPadding(pixels ...int) WindowOption { return pairOption("output_padding", pixels) }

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

// MaxPool2D gives the largest element in each window of images whose channels come last. NaN is the largest.
func MaxPool2D(s *Scope, images Handle, height, width int, options ...WindowOption) Handle {
	return pool(s, "MaxPool2D", 2, images, height, width, options)
}

// AveragePool2D gives the mean of each window of images whose channels come last. Padding counts as zeros.
func AveragePool2D(s *Scope, images Handle, height, width int, options ...WindowOption) Handle {
	return pool(s, "AveragePool2D", 1, images, height, width, options)
}

// pool returns the first of a pooling's results.
func pool(s *Scope, name string, count int, images Handle, height, width int, options []WindowOption) Handle {
	a := sliding(attrs{"size": []int{height, width}, "stride": []int{height, width}}, options)
	for _, foreign := range []string{"dilation", "groups", "output_padding"} {
		if a[foreign] != nil {
			return s.Fail(name, invalid.Argument("a pooling has no %s; its options are ops.WithStride and ops.WithPadding", foreign))
		}
	}
	var results [2]Handle
	s.issue(results[:count], name, a, []Handle{images})
	return results[0]
}
