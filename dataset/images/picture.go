package images

import (
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/machine"
	"github.com/lockstep/lockstep/tensor"
)

const (
	maxPixels = 1 << 27
	// bytesPerPixel is about the most that loading takes, which is for a progressive JPEG.
	bytesPerPixel = 32
)

type size struct{ height, width int }

func (s size) String() string { return fmt.Sprintf("%d high and %d wide", s.height, s.width) }

// pixels is a float so that it cannot overflow.
func (s size) pixels() float64 { return float64(s.height) * float64(s.width) }

func pixelLimit() int64 { return min(maxPixels, machine.Memory()/bytesPerPixel) }

// check refuses a size that is too large to allocate.
func (s size) check() error {
	if s.pixels() > float64(pixelLimit()) {
		return tensor.Errorf(tensor.ResourceExhausted, "an image that is %v has more than the limit of %d pixels; use a smaller one", s, pixelLimit())
	}
	return nil
}

// A picture is rows of pixels without gaps, with a byte for each channel.
type picture struct {
	size
	channels int
	pixels   []byte
}

// reset gives the picture another size, and arbitrary pixels.
func (p *picture) reset(to size, channels int) {
	p.size, p.channels, p.pixels = to, channels, resized(p.pixels, to.height*to.width*channels)
}

func (p picture) row(y int) []byte { return p.pixels[y*p.width*p.channels:][:p.width*p.channels] }

// resized returns a slice of the length, with arbitrary elements, in the memory of s if that is enough.
func resized[T any](s []T, length int) []T { return slices.Grow(s[:0], length)[:length] }

// crop keeps a rectangle of the current picture. What lies outside the picture is black.
func (w *workspace) crop(top, left int, to size) {
	source, target := w.next(to)
	clear(target.pixels)
	start, stop := max(left, 0), min(left+to.width, source.width)
	for y := max(top, 0); start < stop && y < min(top+to.height, source.height); y++ {
		copy(target.row(y - top)[(start-left)*source.channels:], source.row(y)[start*source.channels:stop*source.channels])
	}
}

func (w *workspace) flipHorizontally() {
	source, target := w.next(w.current.size)
	for y := range source.height {
		from, to := source.row(y), target.row(y)
		for channel := range source.channels {
			for i, j := channel, len(to)-source.channels+channel; j >= 0; i, j = i+source.channels, j-source.channels {
				to[j] = from[i]
			}
		}
	}
}

func (w *workspace) flipVertically() {
	source, target := w.next(w.current.size)
	for y := range source.height {
		copy(target.row(source.height-1-y), source.row(y))
	}
}

func (w *workspace) transpose() {
	source, target := w.next(size{w.current.width, w.current.height})
	for y := range source.height {
		row := source.row(y)
		for x := range source.width {
			copy(target.pixels[(x*target.width+y)*source.channels:], row[x*source.channels:][:source.channels])
		}
	}
}
