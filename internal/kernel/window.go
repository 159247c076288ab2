package kernel

import (
	"github.com/lockstep/lockstep/tensor"
)

// A Window slides over images of shape [examples, height, width, channels]. Each pair is for the height and the width.
type Window struct {
	Size, Stride, Padding [2]int
	Gaps                  [2]int // the pixels between the taps of a convolution: its dilation, less 1
}

// images views a batch of images, or some of their rows, columns and channels.
type images struct {
	data                 []byte
	count, height, width int
	channels, pixel      int // the second in bytes
	step, row, image     int // bytes from one pixel, row and image to the next
}

func imagesOf(t *tensor.Tensor) images { return imagesIn(t.Bytes(), t.DType(), t.Shape()) }

// imagesIn takes nil for images of which only the lengths matter.
func imagesIn(data []byte, dtype tensor.DType, shape tensor.Shape) images {
	pixel := shape[3] * dtype.Size()
	return images{data, shape[0], shape[1], shape[2], shape[3], pixel, pixel, shape[2] * pixel, shape[1] * shape[2] * pixel}
}

// nth returns an image, of a view that leaves nothing out.
func (x images) nth(i int) []byte { return x.data[i*x.image:][:x.image] }

// from returns the data from a pixel of the ith image on.
func (x images) from(i, y, column int) []byte { return x.data[i*x.image+y*x.row+column*x.step:] }

// inOneRow joins the rows of each image, of a view that leaves nothing out.
func (x images) inOneRow() images {
	x.height, x.width, x.row = 1, x.height*x.width, x.image
	return x
}

// group keeps one of so many equal runs of channels.
func (x images) group(index, groups int) images {
	x.channels, x.pixel = x.channels/groups, x.pixel/groups
	x.data = x.data[index*x.pixel:]
	return x
}

// sampled keeps the rows or the columns from first on that lie period apart.
func (x images) sampled(axis, first, period int) images {
	length, stride := &x.height, &x.row
	if axis == 1 {
		length, stride = &x.width, &x.step
	}
	*length = ceilDiv(max(*length-first, 0), period)
	if *length > 0 {
		x.data = after(x.data, first**stride)
	}
	*stride *= period
	return x
}

// gather copies a rectangle of pixels, from the first in src on, into rows that lie dstRow bytes apart and have no gaps.
func (x images) gather(dst []byte, dstRow int, src []byte, rows, columns int) {
	if x.step == x.pixel {
		copyRows(dst, dstRow, src, x.row, rows, columns*x.pixel)
		return
	}
	for row := range rows {
		copyRows(dst[row*dstRow:], x.pixel, src[row*x.row:], x.step, columns, x.pixel)
	}
}
