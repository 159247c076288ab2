package images

// weightBits is the precision of a filter's weights. It is Pillow's, so that the results are too.
const weightBits = 22

// taps are the weights with which each position along an axis is mixed from those of another length.
type taps struct {
	runs    []run
	weights []int32 // of all runs
}

// A run is the source positions of one result: from first on, one for each weight from start up to stop.
type run struct{ first, start, stop int }

// compute sets the taps of a triangle filter, which is widened when shrinking so that every pixel counts. Products are converted
// before they are added, since some architectures would otherwise fuse the two and round differently.
func (t *taps) compute(from, to int) {
	t.runs, t.weights = t.runs[:0], t.weights[:0]
	scale := float64(from) / float64(to)
	radius := max(scale, 1)
	steepness := 1 / radius
	for position := range to {
		center := float64((float64(position) + 0.5) * scale)
		first, stop := max(int(center-radius+0.5), 0), min(int(center+radius+0.5), from)
		weight := func(i int) float64 {
			distance := float64((float64(i) - center + 0.5) * steepness)
			return max(1-max(distance, -distance), 0)
		}
		total := 0.0
		for i := first; i < stop; i++ {
			total += weight(i)
		}
		t.runs = append(t.runs, run{first, len(t.weights), len(t.weights) + stop - first})
		for i := first; i < stop; i++ {
			t.weights = append(t.weights, int32(float64(weight(i)/total*(1<<weightBits))+0.5))
		}
	}
}

// resize scales the current picture along one axis and then the other, and rounds to bytes after each.
func (w *workspace) resize(to size) {
	// The width goes first, except where Pillow has the height first, or the picture between the two would be too large.
	from, between := w.current.size, size{w.current.height, to.width}
	isTall := from.height > 100*from.width && to.height < from.height
	if isTall || between.pixels() > maxPixels {
		w.resizeHeight(to.height)
	}
	w.resizeWidth(to.width)
	w.resizeHeight(to.height)
}

func (w *workspace) resizeWidth(width int) {
	if width == w.current.width {
		return
	}
	source, target := w.next(size{w.current.height, width})
	w.taps.compute(source.width, width)
	for y := range source.height {
		from, to := source.row(y), target.row(y)
		for x, r := range w.taps.runs {
			weights := w.taps.weights[r.start:r.stop]
			for channel := range source.channels {
				to[x*source.channels+channel] = mix(from[r.first*source.channels+channel:], source.channels, weights)
			}
		}
	}
}

func (w *workspace) resizeHeight(height int) {
	if height == w.current.height {
		return
	}
	source, target := w.next(size{height, w.current.width})
	w.taps.compute(source.height, height)
	for y, r := range w.taps.runs {
		to, weights := target.row(y), w.taps.weights[r.start:r.stop]
		from := source.pixels[r.first*len(to):]
		for i := range to {
			to[i] = mix(from[i:], len(to), weights)
		}
	}
}

// mix returns the weighted sum of values that lie a stride apart.
func mix(values []byte, stride int, weights []int32) byte {
	sum := int32(1 << (weightBits - 1))
	for i, weight := range weights {
		sum += int32(values[i*stride]) * weight
	}
	return byte(min(sum>>weightBits, 255))
}
