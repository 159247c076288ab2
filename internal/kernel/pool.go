package kernel

import (
	"context"
	"math"
	"math/bits"
	"slices"
	"unsafe"

	"github.com/lockstep/lockstep/tensor"
)

// A poolJob is one row of pooled pixels. Steps and offsets are in elements.
type poolJob struct {
	image, pooled            *byte // at the first window, and at its result
	chosen                   *byte // an int32 for each pooled element
	taps                     *int  // the offset of each pixel of a window
	tapCount                 int
	pixels, imageStep        int
	channels                 int
	firstChannel, endChannel int // those to work on
}

type poolLoop func(*poolJob)

// What a poolLoop does with each window. All go through its taps from the last to the first.
const (
	largest = iota
	addToChosen
	setChosen // addToChosen with zeros, for windows that cover each pixel once
	sumOfAll
	addToAll
	poolKinds
)

// A pooler has the loops for float32 channels in whole vectors.
type pooler struct {
	lanes int
	loops [poolKinds]poolLoop
}

// MaxPool2D gives the largest element of each window, and which of the window's pixels holds it first.
func MaxPool2D(ctx context.Context, out, chosen, x *tensor.Tensor, window Window) error {
	return pool(ctx, largest, x, out, chosen, window)
}

// MaxPool2DGradient hands each pooled element's gradient to the pixel that was chosen. An index outside the window
// chooses none.
func MaxPool2DGradient(ctx context.Context, out, gradient, chosen *tensor.Tensor, window Window) error {
	if to := imagesOf(out); window.Stride == window.Size && window.Padding == [2]int{} && to.height%window.Size[0] == 0 && to.width%window.Size[1] == 0 {
		return pool(ctx, setChosen, out, gradient, chosen, window)
	}
	return pool(ctx, addToChosen, out, gradient, chosen, window)
}

// SumPool2D gives the sum of each window.
func SumPool2D(ctx context.Context, out, x *tensor.Tensor, window Window) error {
	return pool(ctx, sumOfAll, x, out, nil, window)
}

// SumPool2DGradient adds each pooled element's gradient to every pixel of its window.
func SumPool2DGradient(ctx context.Context, out, gradient *tensor.Tensor, window Window) error {
	return pool(ctx, addToAll, out, gradient, nil, window)
}

func pool(ctx context.Context, kind int, image, pooled, chosen *tensor.Tensor, window Window) error {
	if pooled.Len() == 0 {
		return nil
	}
	large, small, backward := imagesOf(image), imagesOf(pooled), kind == addToChosen || kind == addToAll
	indices := small
	if chosen != nil {
		indices = imagesOf(chosen)
	}
	return inParts(ctx, image.DType(), large.count, func(w *workspace, _, start, stop int) {
		frame := w.padded(large, window)
		if kind == largest && frame.data != nil {
			Fill(frame.data, Element(w.dtype, math.Inf(-1)))
		} else {
			clear(frame.data)
		}
		taps := cast[int](w.area(forRight, window.Size[0]*window.Size[1]*bits.UintSize/8))
		for i := range taps {
			taps[i] = (i/window.Size[1]*frame.width + i%window.Size[1]) * large.channels
		}
		job := &w.pool
		*job = poolJob{taps: &taps[0], tapCount: len(taps), pixels: small.width, imageStep: window.Stride[1] * large.channels, channels: large.channels}
		for i := start; i < stop && ctx.Err() == nil; i++ {
			var shown []byte
			if backward {
				shown = frame.blank(i)
			} else {
				shown = frame.show(i)
			}
			for y := range small.height {
				job.image = &shown[y*window.Stride[0]*frame.row:][:window.Size[0]*frame.row][0]
				job.pooled, job.chosen = &small.nth(i)[y*small.row], &indices.nth(i)[y*indices.row]
				w.poolRow(kind)
			}
			if backward {
				frame.keep(i)
			}
		}
	})
}

func (w *workspace) poolRow(kind int) {
	job, done := &w.pool, 0
	for _, p := range slices.Backward(active.poolers) {
		if whole := (job.channels - done) / p.lanes * p.lanes; whole > 0 && w.dtype == tensor.Float32 {
			job.firstChannel, job.endChannel = done, done+whole
			p.loops[kind](job)
			done += whole
		}
	}
	switch job.firstChannel, job.endChannel = done, job.channels; {
	case done == job.channels:
	case w.dtype == tensor.Float32:
		portablePool[float32](job, kind)
	default:
		portablePool[float64](job, kind)
	}
}

func portablePool[T float](job *poolJob, kind int) {
	taps, count := unsafe.Slice(job.taps, job.tapCount), job.pixels*job.channels
	image := sliceAt[T](job.image, (job.pixels-1)*job.imageStep+taps[len(taps)-1]+job.channels)
	pooled, chosen := sliceAt[T](job.pooled, count), sliceAt[int32](job.chosen, count)
	for pixel := range job.pixels {
		for channel := job.firstChannel; channel < job.endChannel; channel++ {
			window, i := image[pixel*job.imageStep+channel:], pixel*job.channels+channel
			switch kind {
			case largest:
				best, index := T(math.Inf(-1)), 0
				for tap, offset := range slices.Backward(taps) {
					if value := window[offset]; value >= best || isNaN(value) {
						best, index = value, tap
					}
				}
				pooled[i], chosen[i] = best, int32(index)
			case setChosen:
				for _, offset := range taps {
					window[offset] = 0
				}
				fallthrough
			case addToChosen:
				if tap := int(chosen[i]); 0 <= tap && tap < len(taps) {
					window[taps[tap]] += pooled[i]
				}
			case sumOfAll:
				pooled[i] = 0
				for _, offset := range slices.Backward(taps) {
					pooled[i] += window[offset]
				}
			case addToAll:
				for _, offset := range taps {
					window[offset] += pooled[i]
				}
			}
		}
	}
}
