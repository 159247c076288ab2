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

// A frame shows one image at a time with a border around it, so that no window has to mind the edges.
type frame struct {
	of            images
	top, left     int // of the image within the frame
	height, width int
	row           int    // in bytes
	data          []byte // nil if the image needs no border
}

// framed returns a frame that is at least as large as asked. Its border is rubbish until it is filled.
func (w *workspace) framed(of images, top, left, height, width int) frame {
	f := frame{of: of, top: top, left: left, height: max(height, top+of.height), width: max(width, left+of.width)}
	if f.row = f.width * of.pixel; f.height > of.height || f.width > of.width {
		f.data = w.area(forLeft, f.height*f.row)
	}
	return f
}

// padded returns the frame that the window slides over.
func (w *workspace) padded(of images, window Window) frame {
	return w.framed(of, window.Padding[0], window.Padding[1], of.height+2*window.Padding[0], of.width+2*window.Padding[1])
}

func (f *frame) inside() []byte { return f.data[f.top*f.row+f.left*f.of.pixel:] }

// show returns the frame with the ith image in it.
func (f *frame) show(i int) []byte {
	if f.data == nil {
		return f.of.nth(i)
	}
	copyRows(f.inside(), f.row, f.of.nth(i), f.of.row, f.of.height, f.of.row)
	return f.data
}

// blank returns a frame of zeros, in which to draw the ith image and then keep it.
func (f *frame) blank(i int) []byte {
	canvas := f.data
	if canvas == nil {
		canvas = f.of.nth(i)
	}
	clear(canvas)
	return canvas
}

func (f *frame) keep(i int) {
	if f.data != nil {
		copyRows(f.of.nth(i), f.of.row, f.inside(), f.row, f.of.height, f.of.row)
	}
}
