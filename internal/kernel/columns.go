package kernel

import (
	"context"
	"unsafe"

	"github.com/lockstep/lockstep/tensor"
)

// A norm over images has its factors for each channel, and so for each column of a matrix whose rows are the pixels. Its
// loops go down one vector of columns at a time, with their factors and sums in registers. Each sum is one chain in order
// of rows, so the bits do not depend on the width of the vectors.

// A columnJob is a block of rows, which is small enough to stay in the first-level cache.
type columnJob struct {
	x, g, out     *byte // the last two as the loop needs
	factors, sums *byte // a row for each, of float64 if the loop is for moments
	rows, width   int
	first, stop   int // the columns to work on
}

type columnLoop func(*columnJob)

// What a columnLoop does.
const (
	sumPowers     = iota // of x·scale - pivot: the first and the second
	scaleColumns         // out = the activation of normal·weight + bias, where normal is x with its moments taken out
	sumGradients         // of g·normal and g, where the activation passes g
	inputGradient        // out = (g·weight - meanGradient - normal·meanProduct) / deviation, with the same g
	columnKinds
)

// The rows of factors: those of sumPowers, and those of the other loops. Halves, because the difference of two floats
// may be twice the largest.
const (
	scaleRow = iota
	pivotRow
)

const (
	halfMeanRow = iota
	residueRow  // what rounding took from half of the mean
	inverseRow  // 2 / deviation
	weightRow
	biasRow
	lowRow // the bounds of the activation, or NaN for none
	highRow
	meanProductRow
	meanGradientRow
	reciprocalRow // 1 / deviation
	factorRows
)

// columnLanes is a multiple of the float32 lanes of any vector.
const columnLanes = 16

// A columnPass takes one kind of loop over the examples, each of which has its own factors and sums. The whole batch
// may count as one example.
type columnPass struct {
	kind                     int
	dtype                    tensor.DType
	x, g, out                []byte
	examples, rows, channels int
	factors                  func(example, channel int, column *[factorRows]float64)
}

// These say where sums are cut, so a change to either changes results.
const (
	leastColumnPart = 32 << 10 // elements
	maxColumnParts  = 16       // of an example
)

// width joins rows until they are whole vectors.
func (p *columnPass) width() int {
	return p.channels * min(columnLanes/gcd(p.channels, columnLanes), p.rows)
}

// ColumnCuts returns the width into which a norm joins so many pixels of one example, and the parts of its sums over those.
func ColumnCuts(pixels, channels int) (width, parts int) {
	p, length := columnPass{rows: pixels, channels: channels}, pixels*channels
	width = p.width()
	return width, min(ceilDiv(length, leastColumnPart), maxColumnParts, ceilDiv(ceilDiv(length, width), 8))
}

func (p *columnPass) summing() bool { return p.kind == sumPowers || p.kind == sumGradients }

// run returns the sums, if the loop has any, as [examples, 2, channels].
func (p *columnPass) run(ctx context.Context) ([]float64, error) {
	length, each := p.rows*p.channels, 0
	width, parts := ColumnCuts(p.rows, p.channels)
	rows := ceilDiv(length, width)
	if p.summing() {
		each = 2 * p.channels
	}
	sums := make([]float64, p.examples*parts*each)
	err := inParts(ctx, p.dtype, p.examples*parts, p.examples*length*elementCost, func(w *workspace, _, start, stop int) {
		for i := start; i < stop && ctx.Err() == nil; i++ {
			example, part := i/parts, i%parts
			if i == start || part == 0 {
				p.setFactors(w, example)
			}
			first, last := rows*part/parts*width, min(rows*(part+1)/parts*width, length)
			p.runPart(ctx, w, sums[i*each:][:each], example*length+first, example*length+last)
		}
	})
	for i := 0; each > 0 && i < p.examples*parts; i++ {
		total, part := sums[i/parts*each:][:each], sums[i*each:][:each]
		if i%parts == 0 {
			copy(total, part)
		} else {
			Combine(Add, tensor.Float64, cast[byte](total), cast[byte](total), cast[byte](part))
		}
	}
	return sums[:p.examples*each], err
}

// precision returns the type of the factors and sums.
func (p *columnPass) precision() tensor.DType {
	if p.kind == sumPowers {
		return tensor.Float64
	}
	return p.dtype
}

func (p *columnPass) setFactors(w *workspace, example int) {
	row := p.width() * p.precision().Size()
	factors := w.area(forRight, factorRows*row)
	if p.precision() == tensor.Float32 {
		layFactors(p, cast[float32](factors), example)
	} else {
		layFactors(p, cast[float64](factors), example)
	}
	w.column.factors = &factors[0]
}

func layFactors[T float](p *columnPass, factors []T, example int) {
	var column [factorRows]float64
	width := p.width()
	for channel := range p.channels {
		p.factors(example, channel, &column)
		for row, factor := range &column {
			for i := channel; i < width; i += p.channels {
				factors[row*width+i] = T(factor)
			}
		}
	}
}

// runPart works on the elements from start up to stop, and adds their sums to the totals.
func (p *columnPass) runPart(ctx context.Context, w *workspace, totals []float64, start, stop int) {
	const blockBytes = 8 << 10
	width := p.width()
	blockRows := max(blockBytes/(width*w.size), 8)
	sums := w.area(forSums, 2*width*p.precision().Size())
	w.column.sums, w.column.width = &sums[0], width
	for start < stop && ctx.Err() == nil {
		clear(sums)
		for end := min(start+sequentialRows*width, stop); start < end; {
			columns := min(width, end-start)
			rows := min((end-start)/columns, blockRows)
			p.runBlock(w, start, rows, columns)
			start += rows * columns
		}
		switch {
		case !p.summing():
		case p.precision() == tensor.Float32:
			addColumns(totals, cast[float32](sums))
		default:
			addColumns(totals, cast[float64](sums))
		}
	}
}

// addColumns adds two rows of sums to two rows of totals, whose length divides theirs.
func addColumns[T float](totals []float64, sums []T) {
	channels, width := len(totals)/2, len(sums)/2
	for row := range 2 {
		into := totals[row*channels:][:channels]
		for first := 0; first < width; first += channels {
			for i, sum := range sums[row*width+first:][:channels] {
				into[i] += float64(sum)
			}
		}
	}
}

func (p *columnPass) runBlock(w *workspace, start, rows, columns int) {
	job := &w.column
	block := func(data []byte) *byte {
		if data == nil {
			return nil
		}
		return &data[start*w.size:][:rows*columns*w.size][0]
	}
	job.x, job.g, job.out, job.rows, job.first = block(p.x), block(p.g), block(p.out), rows, 0
	if fast := active.columns[p.kind]; fast != nil && p.dtype == tensor.Float32 && columns >= columnLanes {
		job.stop = columns / columnLanes * columnLanes
		fast(job)
		job.first = job.stop
	}
	job.stop = columns
	switch {
	case job.first == job.stop:
	case p.dtype == tensor.Float32:
		portableColumns[float32](p.kind, job)
	default:
		portableColumns[float64](p.kind, job)
	}
}

// portableColumns is the plain Go twin of every columnLoop.
func portableColumns[T float](kind int, job *columnJob) {
	length := (job.rows-1)*job.width + job.stop
	x := sliceAt[T](job.x, length)
	if kind == sumPowers {
		portablePowers(job, x)
		return
	}
	factors, sums := sliceAt[T](job.factors, factorRows*job.width), sliceAt[T](job.sums, 2*job.width)
	element := func(p *byte, i int) *T { return at[T](p, i*int(unsafe.Sizeof(x[0]))) }
	for column := job.first; column < job.stop; column++ {
		var f [factorRows]T
		for row := range f {
			f[row] = factors[row*job.width+column]
		}
		for i := column; i < length; i += job.width {
			normal := T((T(x[i]*0.5) - f[halfMeanRow] - f[residueRow]) * f[inverseRow])
			y := T(normal*f[weightRow]) + f[biasRow]
			if kind == scaleColumns {
				*element(job.out, i) = clamped(y, f[lowRow], f[highRow])
				continue
			}
			g := *element(job.g, i)
			if y <= f[lowRow] || f[highRow] <= y {
				g = 0
			}
			if kind == sumGradients {
				sums[column] += T(g * normal)
				sums[job.width+column] += g
			} else {
				*element(job.out, i) = (T(g*f[weightRow]) - (T(normal*f[meanProductRow]) + f[meanGradientRow])) * f[reciprocalRow]
			}
		}
	}
}

func portablePowers[T float](job *columnJob, x []T) {
	factors, sums := sliceAt[float64](job.factors, 2*job.width), sliceAt[float64](job.sums, 2*job.width)
	for column := job.first; column < job.stop; column++ {
		scale, pivot := factors[scaleRow*job.width+column], factors[pivotRow*job.width+column]
		first, second := sums[column], sums[job.width+column]
		for i := column; i < len(x); i += job.width {
			distance := float64(float64(x[i])*scale) - pivot
			first += distance
			second += float64(distance * distance)
		}
		sums[column], sums[job.width+column] = first, second
	}
}

// clamped hands on a NaN, and ignores a bound that is one.
func clamped[T float](x, low, high T) T {
	switch {
	case x < low:
		return low
	case high < x:
		return high
	}
	return x
}
