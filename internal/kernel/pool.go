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
	if err := pool(ctx, largest, x, out, chosen, window); err != nil || out.Len() == 0 {
		return err
	}
	if window.Padding != [2]int{} {
		avoidPadding(imagesOf(chosen), imagesOf(x), window)
	}
	return nil
}

// avoidPadding moves a choice from the padding, which ties with a window full of -∞ and would lose its gradient, to
// the window's first pixel in the image.
func avoidPadding(chosen, x images, window Window) {
	rows, columns := window.overlap(0, x.height, chosen.height), window.overlap(1, x.width, chosen.width)
	for y := range chosen.height {
		for column := range chosen.width {
			first := rows.inside(y).first*window.Size[1] + columns.inside(column).first
			if first == 0 {
				break // as it is for the rest of the row
			}
			for i := range chosen.count {
				taps := cast[int32](chosen.nth(i)[y*chosen.row+column*chosen.pixel:][:chosen.pixel])
				for channel, tap := range taps {
					taps[channel] = max(tap, int32(first))
				}
			}
		}
	}
}

// MaxPool2DGradient hands each pooled element's gradient to the pixel that was chosen. An index outside the window
// chooses none.
func MaxPool2DGradient(ctx context.Context, out, gradient, chosen *tensor.Tensor, window Window) error {
	if to := imagesOf(out); window.Stride == window.Size && window.Padding == [2]int{} && to.height%window.Size[0] == 0 && to.width%window.Size[1] == 0 {
		return pool(ctx, setChosen, out, gradient, chosen, window)
	}
	return pool(ctx, addToChosen, out, gradient, chosen, window)
}

// poolWork bounds the elements that a pooling visits between two looks at the context.
const poolWork = 1 << 22

func pool(ctx context.Context, kind int, image, pooled, chosen *tensor.Tensor, window Window) error {
	if pooled.Len() == 0 {
		return nil
	}
	large, small, backward := imagesOf(image), imagesOf(pooled), kind == addToChosen || kind == addToAll
	indices := small
	if chosen != nil {
		indices = imagesOf(chosen)
	}
	if backward && window.UnpoolsWide(pooled.Shape()) && image.DType() == tensor.Float32 {
		return unpoolWide(ctx, kind, image, pooled, chosen, window)
	}
	tapCount := window.Size[0] * window.Size[1]
	pixels := max(poolWork/(tapCount*large.channels), 1)
	return inParts(ctx, image.DType(), large.count, pooled.Len()*tapCount*elementCost, func(w *workspace, _, start, stop int) {
		frame := w.padded(large, small, window)
		if kind == largest && frame.data != nil {
			frame.border = Element(w.dtype, math.Inf(-1))
		}
		taps := cast[int](w.area(forRight, tapCount*bits.UintSize/8))
		for i := range taps {
			taps[i] = i/window.Size[1]*frame.row/w.size + i%window.Size[1]*large.channels
		}
		var divisor []byte
		if kind == sumOfAll || kind == addToAll {
			divisor = Element(w.dtype, float64(tapCount))
		}
		job := &w.pool
		*job = poolJob{taps: &taps[0], tapCount: len(taps), imageStep: window.Stride[1] * large.channels, channels: large.channels}
		for index := start * frame.patches; index < stop*frame.patches; index++ {
			i, patch := frame.patch(index)
			if backward && patch.top == 0 && patch.left == 0 {
				clear(large.nth(i))
			}
			shown, results, choices := frame.show(i, &patch), small.from(i, patch.top, patch.left), indices.from(i, patch.top, patch.left)
			for y := range patch.y.results {
				under := shown[y*window.Stride[0]*frame.row:][:(window.Size[0]-1)*frame.row+patch.x.span()*large.pixel]
				for x := 0; x < patch.x.results; x += pixels {
					if ctx.Err() != nil {
						return
					}
					job.pixels = min(pixels, patch.x.results-x)
					row := results[y*small.row+x*small.pixel:][:job.pixels*small.pixel]
					job.image, job.pooled, job.chosen = &under[x*window.Stride[1]*large.pixel], &row[0], &choices[y*indices.row+x*indices.pixel]
					switch kind {
					case sumOfAll:
						w.averageRow(ctx, row, taps, divisor)
					case addToAll:
						w.shareRow(row, divisor)
					default:
						w.poolRow(kind)
					}
				}
			}
			if backward {
				frame.keep(i, &patch)
			}
		}
	})
}

// UnpoolsWide reports whether so many windows overlap that the gradient of a pooling is summed in float64.
func (window Window) UnpoolsWide(pooled tensor.Shape) bool {
	overlapping := func(axis int) int { return min(ceilDiv(window.Size[axis], window.Stride[axis]), pooled[1+axis]) }
	return overlapping(0)*overlapping(1) > longestChain
}

// unpoolWide works in float64, for a gradient whose windows overlap so much that a pixel takes a long chain of terms.
// They arrive window by window, which leaves no way to cut the chain into blocks.
func unpoolWide(ctx context.Context, kind int, image, pooled, chosen *tensor.Tensor, window Window) error {
	w := takeWorkspace(tensor.Float64)
	defer w.release()
	wideImage, err := tensor.WrapBytes(w.dtype, image.Shape(), w.area(forLeft, image.Len()*w.size))
	if err != nil {
		return err
	}
	widePooled, err := tensor.WrapBytes(w.dtype, pooled.Shape(), w.area(forRight, pooled.Len()*w.size))
	if err != nil {
		return err
	}
	Convert(w.dtype, widePooled.Bytes(), pooled.DType(), pooled.Bytes())
	if err := pool(ctx, kind, wideImage, widePooled, chosen, window); err != nil {
		return err
	}
	Convert(image.DType(), image.Bytes(), w.dtype, wideImage.Bytes())
	return nil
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
