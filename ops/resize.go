package ops

import (
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/tensor"
)

// A ResizeOption says where [ResizeBilinear] samples the images.
type ResizeOption func(attrs)

// WithAlignedCorners maps the centres of the corner pixels onto each other, as PyTorch's align_corners does. The default
// maps their outer corners.
func WithAlignedCorners() ResizeOption { return func(a attrs) { a["align_corners"] = true } }

// ResizeNearest gives images of shape [examples, height, width, channels] a new height and width, by repeating or dropping
// pixels as PyTorch's interpolate does in the mode "nearest". It takes any element type.
func ResizeNearest(s *Scope, images Handle, height, width int) Handle {
	return resize(s, "nearest", images, height, width, nil)
}

// ResizeBilinear is [ResizeNearest] for the mode "bilinear", which blends the floats of the four nearest pixels. It does
// not smooth an image that shrinks.
func ResizeBilinear(s *Scope, images Handle, height, width int, options ...ResizeOption) Handle {
	if isHalf(images) {
		return Cast(s, ResizeBilinear(s, Cast(s, images, tensor.Float32), height, width, options...), images.DType())
	}
	return resize(s, "linear", images, height, width, options)
}

func resize(s *Scope, mode string, images Handle, height, width int, options []ResizeOption) Handle {
	if images.Err() == nil && rankOf(images) != 4 {
		return s.Fail("Resize", invalid.Argument("the images are %v; they must have the shape [examples, height, width, channels]", images.Type()))
	}
	along := func(x Handle, axis, length int) Handle {
		if x.Dim(axis) == length && length > 0 && (mode == "nearest" || x.DType().IsFloat()) {
			return x
		}
		a := attrs{"axis": axis, "length": length, "mode": mode, "align_corners": false}
		option.Apply(a, options)
		return apply(s, "Resize", a, x)
	}
	// A pass along the width moves single pixels, so it gets the fewer rows.
	if height < images.Dim(1) {
		return along(along(images, 1, height), 2, width)
	}
	return along(along(images, 2, width), 1, height)
}
