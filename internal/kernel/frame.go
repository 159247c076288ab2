package kernel

// patchPixels is about the most pixels that a frame shows at a time, which bounds its memory however large an image is.
// Sums are cut where patches are, so a change to it changes results.
const patchPixels = 4096

// A frame shows a patch of an image at a time, with a border where that ends, so that no window has to mind the edges.
type frame struct {
	of           images
	y, x         overlap
	down, across int // results in a whole patch
	patches      int // in an image

	data   []byte      // nil if the image will do as it lies
	row    int         // in bytes
	border []byte      // its element, or nil for zero
	shown  [2]interval // the rows and pixels of data that are not border
}

// A patch is a rectangle of an image's results.
type patch struct {
	top, left int // its first result
	y, x      overlap
}

// framedWithin returns a frame that shows about so many pixels, after the last of which spare bytes may be read.
func (w *workspace) framedWithin(of images, y, x overlap, pixels, spare int) frame {
	f := frame{of: of, y: y, x: x, row: of.row, shown: [2]interval{{first: -1}}}
	f.down, f.across = patchOf(y, x, pixels)
	f.patches = ceilDiv(y.results, f.down) * ceilDiv(x.results, f.across)
	if y.reachesBorder() || x.reachesBorder() || of.step != of.pixel || spare > 0 {
		f.row = x.part(0, f.across).span() * of.pixel
		f.data = w.area(forLeft, y.part(0, f.down).span()*f.row+spare)
	}
	return f
}

// patchOf returns the results along each axis of a patch that has about so many pixels under it.
func patchOf(y, x overlap, pixels int) (down, across int) {
	pixels = max(pixels, 4*y.terms*x.terms) // so that neighbours do not share most of theirs
	across = x.resultsIn(pixels / min(y.span(), 2*y.terms))
	return y.resultsIn(pixels / x.part(0, across).span()), across
}

// padded returns the frame that the window slides over, to give the results.
func (w *workspace) padded(of, results images, window Window) frame {
	return w.framedWithin(of, window.overlap(0, of.height, results.height), window.overlap(1, of.width, results.width), patchPixels, 0)
}

// patch counts through the patches of all images, and returns one with its image.
func (f *frame) patch(index int) (int, patch) {
	if f.patches == 1 {
		return index, patch{y: f.y, x: f.x}
	}
	perRow := ceilDiv(f.x.results, f.across)
	top, left := index%f.patches/perRow*f.down, index%perRow*f.across
	return index / f.patches, patch{top, left, f.y.part(top, f.down), f.x.part(left, f.across)}
}

// show returns the pixels under a patch of the ith image.
func (f *frame) show(i int, p *patch) []byte {
	if f.data == nil {
		return f.of.from(i, p.y.origin, p.x.origin)
	}
	if shown := [2]interval{p.y.covered(), p.x.covered()}; shown != f.shown {
		f.shown = shown
		f.drawBorder()
	}
	if inFrame, inImage := f.inside(i, p); inFrame != nil {
		f.of.gather(inFrame, f.row, inImage, f.shown[0].count, f.shown[1].count)
	}
	return f.data
}

// drawBorder fills all that lies before, between and after the rows that are shown.
func (f *frame) drawBorder() {
	rows, pixels, start := f.shown[0], f.shown[1], 0
	for row := rows.first; row <= rows.first+rows.count; row++ {
		stop := row*f.row + pixels.first*f.of.pixel
		if row == rows.first+rows.count {
			stop = len(f.data)
		}
		if f.border == nil {
			clear(f.data[start:stop])
		} else {
			Fill(f.data[start:stop], f.border)
		}
		start = stop + pixels.count*f.of.pixel
	}
}

// keep stores what has been drawn on the patch that is shown.
func (f *frame) keep(i int, p *patch) {
	if inFrame, inImage := f.inside(i, p); inFrame != nil {
		copyRows(inImage, f.of.row, inFrame, f.row, f.shown[0].count, f.shown[1].count*f.of.pixel)
	}
}

// inside returns the first pixel that the frame has a copy of, in both places, or nil if it has none.
func (f *frame) inside(i int, p *patch) (inFrame, inImage []byte) {
	rows, pixels := f.shown[0], f.shown[1]
	if rows.count == 0 || pixels.count == 0 {
		return nil, nil
	}
	return f.data[rows.first*f.row+pixels.first*f.of.pixel:], f.of.from(i, p.y.origin+rows.first, p.x.origin+pixels.first)
}

// span returns the positions from the first term of the first result to the last of the last.
func (o overlap) span() int { return (o.results-1)*o.resultStep + o.terms }

// resultsIn returns how many results span at most so many positions, and at least one.
func (o overlap) resultsIn(positions int) int {
	return min(max((positions-o.terms)/o.resultStep+1, 1), o.results)
}

func (o overlap) reachesBorder() bool { return o.origin < 0 || o.origin+o.span() > o.length }

// covered returns the part of the span that lies in the image.
func (o overlap) covered() interval {
	o.terms = o.span()
	return o.inside(0)
}

// part returns at most count results from the given one on.
func (o overlap) part(first, count int) overlap {
	o.origin, o.results = o.position(first, 0), min(count, o.results-first)
	return o
}
