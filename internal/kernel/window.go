package kernel

import (
	"github.com/lockstep/lockstep/tensor"
)

// A Window slides over images of shape [examples, height, width, channels]. Each pair is for the height and the width.
type Window struct {
	Size, Stride, Padding [2]int
}

// images views a batch of images.
type images struct {
	data                 []byte
	count, height, width int
	channels, pixel, row int // the last two in bytes
}

func imagesOf(t *tensor.Tensor) images {
	shape := t.Shape()
	pixel := shape[3] * t.DType().Size()
	return images{t.Bytes(), shape[0], shape[1], shape[2], shape[3], pixel, shape[2] * pixel}
}

func (x images) nth(i int) []byte { return x.data[i*x.height*x.row:][:x.height*x.row] }

// from returns the ith image from a pixel on.
func (x images) from(i, y, column int) []byte { return x.nth(i)[y*x.row+column*x.pixel:] }
