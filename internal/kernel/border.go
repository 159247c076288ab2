package kernel

import "context"

// A frame's border of zeros spares a convolution from minding the edges, but only while the other factor is finite: zero
// times a NaN or an infinity is a NaN, in a result that the number has no part in. Then the border must be left out.

// An overlap describes one axis of a product over a frame. Each result takes each of its terms from a position
// of the image, which is border unless it lies from 0 up to length.
type overlap struct {
	results, terms               int
	origin, resultStep, termStep int
	length                       int
}

// An interval is some consecutive results or terms.
type interval struct{ first, count int }

func (o overlap) position(result, term int) int {
	return o.origin + result*o.resultStep + term*o.termStep
}

// inside returns the terms of a result that lie in the image.
func (o overlap) inside(result int) interval {
	start := o.position(result, 0)
	first := ceilDiv(max(-start, 0), o.termStep)
	stop := min(ceilDiv(max(o.length-start, 0), o.termStep), o.terms)
	if stop <= first {
		return interval{}
	}
	return interval{first, stop - first}
}

// runs yields the longest runs of results that have the same terms in the image.
func (o overlap) runs(yield func(results, terms interval) bool) {
	for first := 0; first < o.results; {
		terms, stop := o.inside(first), first+1
		for stop < o.results && o.inside(stop) == terms {
			stop++
		}
		if !yield(interval{first, stop - first}, terms) {
			return
		}
		first = stop
	}
}

// computeOver is computeInside if the border has to be minded, and else takes all terms.
func (w *workspace) computeOver(ctx context.Context, p *product, y, x overlap, mindBorder bool) {
	switch {
	case mindBorder:
		w.computeInside(ctx, p, y, x)
	case p.planes == 1:
		w.computeTall(ctx, p)
	default:
		w.computeInPieces(ctx, p)
	}
}

// computeInside is computeInPieces without the terms that lie in the border. y describes p's planes and segments, and x
// its rows and depth, either of which may hold several channels for each position.
func (w *workspace) computeInside(ctx context.Context, p *product, y, x overlap) {
	rowChannels, depthChannels := p.rows/x.results, p.depth/x.terms
	for planes, segments := range y.runs {
		for rows, depth := range x.runs {
			top, front := rows.first*rowChannels, depth.first*depthChannels
			q := *p
			q.planes, q.rows, q.segments, q.depth = planes.count, rows.count*rowChannels, segments.count, depth.count*depthChannels
			q.c = p.c[planes.first*p.cPlane+top*p.cRow:]
			q.a = p.a[planes.first*p.aPlane+top*p.aRow+segments.first*p.aSegment+front*p.aStep:]
			q.b = p.b[(segments.first*p.depth+front)*p.bStep:]
			if q.depth < p.depth {
				q.bSegment = p.depth * p.bStep
			}
			w.computeInPieces(ctx, &q)
		}
	}
}

// overlap describes one axis of a window that slides over images of the given length, to give that many results.
func (window Window) overlap(axis, length, results int) overlap {
	return overlap{
		results: results, terms: window.Size[axis],
		origin: -window.Padding[axis], resultStep: window.Stride[axis], termStep: 1, length: length,
	}
}

// transposed swaps the results and the terms.
func (o overlap) transposed() overlap {
	o.results, o.terms, o.resultStep, o.termStep = o.terms, o.results, o.termStep, o.resultStep
	return o
}

// overlap describes how a phase slides over a gradient of the given length.
func (p phase) overlap(length int) overlap {
	return overlap{results: p.count, terms: p.taps, origin: p.origin, resultStep: 1, termStep: 1, length: length}
}
