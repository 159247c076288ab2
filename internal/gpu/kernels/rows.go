package kernels

import (
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// The lengths of row up to which a few threads will do, and up to which the terms of a sum fit local memory.
const shortRow, localRow = 256, 4096

func widthOf(x Array) int { return x.Shape[len(x.Shape)-1] }

// eachRow runs a kernel of rows.h, with a group for each row of x.
func (l *Launcher) eachRow(name string, x Array, given ...arguments) {
	if x.Len() == 0 {
		return
	}
	width, v := widthOf(x), variant{kernel: name, dtype: x.DType, defines: define("CAPACITY", 0)}
	switch {
	case width <= shortRow:
		v.threads, v.defines = 32, define("CAPACITY", shortRow)
	case width <= localRow:
		v.defines = define("CAPACITY", localRow)
	}
	l.launch(x.Len()/width, v, append(given, arguments{"x": x, "width": width})...)
}

func softmax(logarithm bool) func(*Launcher, call) {
	return func(l *Launcher, c call) {
		l.eachRow("softmax", c.in[0], arguments{"out": c.out[0], "logarithm": logarithm})
	}
}

func crossEntropy(l *Launcher, c call) { l.againstLabels(c.out[0], c.in[0], c.in[1], Array{}, false) }

func crossEntropyGradient(l *Launcher, c call) {
	l.againstLabels(c.out[0], c.in[1], c.in[2], c.in[0], true)
}

func (l *Launcher) againstLabels(out, logits, labels, outer Array, givesGradient bool) {
	l.checkIndices(labels, widthOf(logits), kernel.ClassLabel)
	l.eachRow("cross_entropy", logits, arguments{
		"out": out, "labels": labels, "dtype": labels.DType, "outer": outer, "gives_gradient": givesGradient,
	})
}

// linearLoss gives the losses, and as many gradients as the op has further results. It goes band by band, as the CPU does.
func linearLoss(l *Launcher, c call) {
	x, weight, labels := c.in[0], c.in[1], c.in[2]
	if !l.checkIndices(labels, weight.Shape[0], kernel.ClassLabel) {
		l.clear(c.out...)
		return
	}
	for round := 0; round < labels.Len(); round += kernel.RoundIndices {
		stop := min(round+kernel.RoundIndices, labels.Len())
		band := kernel.Band(stop - round)
		if h := l.queue.Hardware(); h.Multiplier != nil && x.DType == tensor.Float32 {
			band = max(band, h.PartialBytes/(4*weight.Shape[0])) // the bits differ anyway, and each band reads all of the weight
		}
		for first := round; first < stop; first += band {
			l.bandLoss(c, x.from(first*widthOf(x)).as(min(band, stop-first), widthOf(x)), first)
		}
	}
}

// bandLoss takes some rows of x, from the given one on.
func (l *Launcher) bandLoss(c call, x Array, first int) {
	defer l.scope()()
	weight, labels, givesGradient := c.in[1], c.in[2], len(c.out) > 1
	rows, classes := x.Shape[0], weight.Shape[0]
	logits := l.scratch(x.DType, rows, classes)
	l.MatMul(logits, factorOf(x, false), factorOf(weight, true), Epilogue{})
	given := arguments{
		"losses": c.out[0].from(first), "logits": logits, "spare": Array{}, "outer": Array{},
		"labels": labels.from(first), "dtype": labels.DType, "gives_gradient": givesGradient,
	}
	if classes > localRow {
		given["spare"] = l.scratch(x.DType, rows, classes)
	}
	if givesGradient {
		given["outer"] = c.in[3].from(first)
	}
	l.eachRow("band_losses", logits, given)
	if givesGradient {
		l.MatMul(c.out[1].from(first*widthOf(x)).as(x.Shape...), factorOf(logits, false), factorOf(weight, false), Epilogue{})
	}
	if len(c.out) > 2 {
		p := &product{out: c.out[2], order: kernel.ProductOrder(rows), accumulates: first > 0}
		l.multiplyMatrices(p, factorOf(logits, true), factorOf(x, false))
	}
}

func rowNorm(centers bool) func(*Launcher, call) {
	return func(l *Launcher, c call) {
		l.eachRow("row_norm", c.in[0], arguments{
			"out": c.out[0], "weight": c.in[1], "bias": c.in[len(c.in)-1], "epsilon": c.attrs.Float("epsilon"), "centers": centers,
		})
	}
}

func rowNormGradient(centers bool) func(*Launcher, call) {
	const measureLength = 4 // of the struct in row_norm.c
	return func(l *Launcher, c call) {
		outer, x, ofWeight := c.in[0], c.in[1], c.out[1]
		if x.Len() == 0 {
			l.clear(ofWeight)
			return
		}
		width := widthOf(x)
		rows := x.Len() / width
		given := arguments{"outer": outer, "x": x, "width": width, "measures": l.scratch(x.DType, rows, measureLength)}
		l.eachRow("row_norm_gradient", x, given,
			arguments{"out": c.out[0], "weight": c.in[2], "epsilon": c.attrs.Float("epsilon"), "centers": centers})
		l.sumInOrder(sumsOf(ofWeight, kernel.RowNormOrder(rows)), func(runs, partials Array) {
			v := variant{kernel: "row_norm_sums", dtype: x.DType, defines: define("CAPACITY", 0)}
			l.each(runs.Shape[0]*width, v, given, arguments{"partials": partials, "runs": runs, "count": runs.Shape[0]})
		})
	}
}

// sumsOf returns a product that has no factors, for a vector whose runs another kernel sums.
func sumsOf(out Array, order kernel.Order) *product {
	none := arguments{"a": Array{}, "a_row": 0, "a_level": 0, "b": Array{}, "b_column": 0, "b_level": 0}
	return &product{
		variant: matricesOf(out.DType, out.DType), factors: []arguments{none, newWalk(nil, nil, nil).arguments("a_strides", "b_strides")},
		batches: 1, rows: 1, columns: out.Len(), order: order, out: out,
	}
}
