package kernel

import (
	"context"

	"github.com/lockstep/lockstep/tensor"
)

// Matrix products and convolutions all come down to tiles: a few rows of the result, one or two vectors wide, that
// stay in registers while a's elements multiply b's vectors. Each element of a tile is one chain of additions in
// order of depth. So its bits depend neither on the width of the vectors, nor on how the result is cut up.

// A tileJob is a row of tiles. Steps and strides are in bytes.
type tileJob struct {
	c, a, b, bias *byte // bias may be nil

	cRow, aRow   int
	aStep, bStep int // from one level of depth to the next
	depth        int // levels in a segment
	segments     int
	aSkip        int // from the end of a segment to the start of the next

	tiles                         int
	cTile, aTile, bTile, biasTile int // from one tile to the next

	// Only for a tile that packs: where it finds b, which it then stores.
	source                 *byte
	sourceStep, sourceTile int

	ahead *[2]prefetch // may be nil

	accumulate bool // start from what c holds
	add        bool // start from zero, and add what c holds at the end
	multiply   bool // multiply by what c holds, after the bias
	relu       bool
	ceiling    float32 // bounds the results last of all, unless it is 0; only for a tiler that has ceilings
}

// A tileLoop stores its tiles in order, and each row by row.
type tileLoop func(*tileJob)

// A tiler has the loops of one element type. Two vectors make a panel.
type tiler struct {
	vector       int                                                            // in bytes
	narrow, wide []tileLoop                                                     // for one and two vectors, by number of rows from 1
	pack         func(dst, src *byte, panelStride, srcStride, rows, panels int) // optional

	// Like narrow and wide, but each lane has its own element of a, which lies beside those of the others.
	lanewise [2][]tileLoop

	ceilings bool // the narrow, wide and lanewise tiles apply tileJob.ceiling

	// Optional: the tallest wide tile, over a b that it packs as it goes. The copy then hides behind the arithmetic.
	packing tileLoop

	// Optional, by number of rows from 1: tiles that are dotColumns wide, over a b that is stored column by column, bStep
	// apart. Their depth is a multiple of dotDepth, in one segment.
	dots []tileLoop

	sparse      []sparseLoop // optional, by number of vectors from 1
	sparseBelow float64      // the share of a that is not zeros, below which those are faster
}

// An Epilogue is what is done to a product before it is stored.
type Epilogue struct {
	Bias *tensor.Tensor // added along the last axis, if it is not nil
	Relu bool
}

// A product is c = a·b for each of some planes. Widths, steps and strides are in bytes.
// b and bias must be readable in whole vectors.
type product struct {
	c, a, b, bias []byte

	rows, width            int
	cRow, aRow             int
	depth, aStep, bStep    int
	segments, aSegment     int
	bPanel                 int
	bSegment               int // 0 if b's segments follow one another, as compute needs
	planes, cPlane, aPlane int
	bPlane                 int // 0 if the planes share b, as all but compute need

	// If source is set, b's whole panels are not filled yet. compute packs them from there, and clears it.
	source     []byte
	sourceStep int

	accumulate, add, multiply, relu bool
	relu6                           bool // in place of relu, if the tiler has ceilings

	// Each column of c has an a of its own, one element after that of the last. Then a too must be readable in whole vectors.
	lanewise bool

	streaming streaming
}

// loops returns those for one and two vectors.
func (t *tiler) loops(p *product) (narrow, wide []tileLoop) {
	if p.lanewise {
		return t.lanewise[0], t.lanewise[1]
	}
	return t.narrow, t.wide
}

// aOffset returns how far the a of a column of c, which is given in bytes, lies from that of the first.
func (p *product) aOffset(column int) int {
	if p.lanewise {
		return column
	}
	return 0
}

func (w *workspace) tiler() *tiler { return &active.tilers[w.dtype] }

// lanes returns the elements of a vector.
func (w *workspace) lanes() int { return w.tiler().vector / w.size }

// tileHeight splits the remaining rows evenly, since a tile of few rows cannot keep the arithmetic units busy.
func (t *tiler) tileHeight(rows int) int {
	tallest := len(t.wide)
	if rows >= tallest*tallest { // which spares the divisions
		return tallest
	}
	return evenly(rows, tallest, 1)
}

// compute makes each element of c one chain, so the depth of all segments together must be at most longestChain.
func (w *workspace) compute(p *product) {
	if p.streaming == depthStreams {
		w.computeDeep(p)
		return
	}
	t := w.tiler()
	p.checkBounds(t.vector, w.size)
	panel := 2 * t.vector
	whole, rest := p.width/panel, p.width%panel
	narrow, wide := t.loops(p)
	var job *tileJob
	for top := 0; top < p.rows; {
		height := t.tileHeight(p.rows - top)
		if p.planes == 1 && whole > 0 {
			if top == 0 || rest > 0 { // which aims the job elsewhere
				job = w.aim(p, top, 0, 0)
				job.tiles, job.cTile, job.aTile, job.bTile, job.biasTile = whole, panel, p.aOffset(panel), p.bPanel, panel
			}
			job.c, job.a = &p.c[top*p.cRow], &p.a[top*p.aRow]
			if p.source != nil {
				w.computePacking(p, job, height)
			} else {
				wide[height-1](job)
			}
		}
		for index := 0; p.planes > 1 && index < whole; index++ {
			wide[height-1](w.aim(p, top, index, 0))
		}
		if rest == t.vector {
			narrow[height-1](w.aim(p, top, whole, 0))
		} else if rest > 0 {
			w.overhang(p, top, height)
		}
		top += height
	}
}

// aim returns the job for some rows of one panel, in every plane from the given one on.
func (w *workspace) aim(p *product, top, panel, plane int) *tileJob {
	job, left := &w.tile, panel*2*w.tiler().vector
	// Field by field, since copying a literal takes as long as a shallow tile.
	job.c, job.a, job.b = &p.c[plane*p.cPlane+top*p.cRow+left], &p.a[plane*p.aPlane+top*p.aRow+p.aOffset(left)], &p.b[plane*p.bPlane+panel*p.bPanel]
	job.cRow, job.aRow, job.aStep, job.bStep = p.cRow, p.aRow, p.aStep, p.bStep
	job.depth, job.segments, job.aSkip = p.depth, p.segments, p.aSegment-p.depth*p.aStep
	job.tiles, job.cTile, job.aTile, job.bTile, job.biasTile = p.planes-plane, p.cPlane, p.aPlane, p.bPlane, 0
	job.accumulate, job.add, job.multiply, job.relu = p.accumulate, p.add, p.multiply, p.relu || p.relu6
	job.bias, job.ahead, job.ceiling = nil, nil, 0
	if p.relu6 {
		job.ceiling = 6
	}
	if p.bias != nil {
		job.bias = &p.bias[left]
	}
	if w.prefetching {
		job.ahead = &w.ahead
	}
	return job
}

// overhang computes the last panel, where the result does not fill whole vectors, in scratch memory.
func (w *workspace) overhang(p *product, top, height int) {
	const together = 16 // planes
	t := w.tiler()
	panel := 2 * t.vector
	narrow, wide := t.loops(p)
	rest, edge, loop := p.width%panel, w.area(forEdge, together*height*panel), wide[height-1]
	if rest < t.vector {
		loop = narrow[height-1]
	}
	// If the rows are all of c, and narrower than the tile, each may spill into the next, which is stored later.
	done := 0
	if rest == p.width && p.cRow == rest && p.rows == height && p.cPlane == height*rest && !p.accumulate && !p.add && !p.multiply {
		done = max(p.planes-ceilDiv(panel, p.cPlane), 0)
	}
	if done > 0 {
		job := w.aim(p, top, 0, 0)
		job.tiles = done
		loop(job)
	}
	for first := done; first < p.planes; first += together {
		job, out := w.aim(p, top, p.width/panel, first), p.c[first*p.cPlane+top*p.cRow+p.width-rest:]
		job.c, job.cRow, job.tiles, job.cTile = &edge[0], panel, min(together, p.planes-first), height*panel
		for plane := 0; (p.accumulate || p.add || p.multiply) && plane < job.tiles; plane++ {
			copyRows(edge[plane*job.cTile:], panel, out[plane*p.cPlane:], p.cRow, height, rest)
		}
		loop(job)
		for plane := range job.tiles {
			copyRows(out[plane*p.cPlane:], p.cRow, edge[plane*job.cTile:], panel, height, rest)
		}
	}
}

// checkBounds does for the assembly what it does not do for itself.
func (p *product) checkBounds(vector, size int) {
	last := roundUp(p.width, vector) - 1
	_ = p.c[(p.planes-1)*p.cPlane+(p.rows-1)*p.cRow+p.width-1]
	_ = p.a[(p.planes-1)*p.aPlane+(p.rows-1)*p.aRow+(p.segments-1)*p.aSegment+(p.depth-1)*p.aStep+max(p.aOffset(last), size-1)]
	_ = p.b[(p.planes-1)*p.bPlane+last/(2*vector)*p.bPanel+(p.segments*p.depth-1)*p.bStep+last%(2*vector)]
	if p.bias != nil {
		_ = p.bias[last]
	}
}

// paddedBias returns the epilogue's bias in whole vectors, or nil.
func (w *workspace) paddedBias(e Epilogue) []byte {
	if e.Bias == nil {
		return nil
	}
	padded := w.area(forBias, roundUp(len(e.Bias.Bytes()), w.tiler().vector))
	clear(padded[copy(padded, e.Bias.Bytes()):])
	return padded
}

// ofNothing sets out to the epilogue of a product that has no terms.
func (e Epilogue) ofNothing(ctx context.Context, out *tensor.Tensor) error {
	clear(out.Bytes())
	if e.Bias != nil {
		if err := Elementwise(ctx, Add, out, out, e.Bias); err != nil {
			return err
		}
	}
	if e.Relu {
		return Elementwise(ctx, Relu, out, out)
	}
	return nil
}
