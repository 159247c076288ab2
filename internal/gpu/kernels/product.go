package kernels

import (
	"encoding/binary"

	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

const (
	span       = 16 // the side of a group of threads that computes a tile
	treeHeight = 40 // more than the sums that any order holds at once
)

// A product is a batch of matrices of sums, for the kernels of product.c.
type product struct {
	variant                       // with the header that says what the factors are
	factors                       []arguments
	batches, rows, columns, depth int
	order                         kernel.Order

	leftAlongDepth, rightAlongDepth bool // consecutive terms of a sum lie side by side in the factor

	out         Array
	epilogue    Epilogue
	biasStep    int  // from one batch to the next
	accumulates bool // only for factors without a border, whose results are never mended
}

func (p *product) results() int { return p.batches * p.rows * p.columns }

// arguments returns all that the kernels take, for one that computes all of the depth, after some that take their place.
func (p *product) arguments(instead arguments) []arguments {
	own := arguments{
		"batches": p.batches, "rows": p.rows, "columns": p.columns, "depth": p.depth,
		"left_along_depth": p.leftAlongDepth, "right_along_depth": p.rightAlongDepth,
		"out": p.out, "bias_step": p.biasStep, "accumulates": p.accumulates,
		"runs": Array{}, "run_count": 1, "listed": false, "partials": Array{}, "finishes": true,
	}
	return append([]arguments{instead, own, p.epilogue.arguments()}, p.factors...)
}

func (e Epilogue) arguments() arguments {
	given := arguments{"bias": Array{}, "has_bias": e.Bias != nil, "relu": e.Relu}
	if e.Bias != nil {
		given["bias"] = *e.Bias
	}
	return given
}

func (p *product) with(kernel string) variant {
	v := p.variant
	v.kernel = kernel
	return v
}

func (l *Launcher) multiply(p *product) {
	switch {
	case p.results() == 0:
	case len(p.order) == 1 && p.order[0].Width == 0:
		l.computeRuns(p, 1, nil)
	default:
		l.sumInOrder(p, func(runs, partials Array) {
			l.computeRuns(p, runs.Shape[0], arguments{"runs": runs, "run_count": runs.Shape[0], "listed": true, "partials": partials, "finishes": false})
		})
	}
}

// computeRuns chooses how many sums a thread keeps. More reuse what it loads, but leave fewer groups to fill the GPU.
func (l *Launcher) computeRuns(p *product, runs int, instead arguments) {
	if !p.dtype.IsFloat() || p.columns == 1 && p.batches > 1 || p.rows*p.columns <= span {
		l.each(runs*p.results(), p.with("direct"), p.arguments(instead)...)
		return
	}
	groups := func(rows, columns int) int {
		return runs * p.batches * ceilDiv(p.rows, span*rows) * ceilDiv(p.columns, span*columns)
	}
	v, rows, columns := p.with("tiled"), 4, 4
	switch {
	case p.rows <= span:
		rows, columns = 1, 1
	case p.columns <= span:
		columns = 1
	case p.dtype == tensor.Float32 && min(p.rows, p.columns) >= 8*span && groups(8, 8) >= l.queue.Hardware().Units:
		rows, columns, v.paired = 8, 8, true
	}
	v.defines += define("ROWS", rows) + define("COLUMNS", columns)
	l.launch(groups(rows, columns), v, p.arguments(instead)...)
}

// sumInOrder finishes a product's results from the sums of its runs. It has compute give those of as many runs at a time as
// there is scratch memory for. The runs have a row each.
func (l *Launcher) sumInOrder(p *product, compute func(runs, partials Array)) {
	defer l.scope()()
	var encoded []byte
	held, mostHeld := 0, 0
	for _, run := range p.order {
		for _, field := range []int{run.First, run.Count, run.Width, run.Merges} {
			encoded = binary.NativeEndian.AppendUint64(encoded, uint64(field))
		}
		held += 1 - run.Merges
		mostHeld = max(mostHeld, held)
	}
	const fields = 4
	table, each := l.table(tensor.Int64, encoded), p.results()
	slots := min(max(l.queue.Hardware().PartialBytes/(each*p.dtype.Size()), mostHeld+1), len(p.order))
	partials := l.scratch(p.dtype, slots, each)
	held = 0
	for done := 0; done < len(p.order); {
		some := p.order[done:min(done+slots-held, len(p.order))]
		runs := table.from(done*fields).as(len(some), fields)
		done += len(some)
		compute(runs, partials.from(held*each))
		l.each(each, p.with("merge"), p.arguments(arguments{
			"runs": runs, "run_count": len(some), "partials": partials, "held": held, "finishes": done == len(p.order),
		})...)
		for _, run := range some {
			held += 1 - run.Merges
		}
	}
}
