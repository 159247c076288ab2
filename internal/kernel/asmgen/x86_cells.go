package main

import (
	"fmt"
	"slices"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// A place is one of the vectors that a field of a kernel.cellJob points to.
type place struct {
	field string
	index int
}

// sequenceWidths has the fields that lie in a sequence, and how many vectors that has at each position.
var sequenceWidths = map[string]uint8{"inputs": 4, "gates": 4, "outputs": 1, "savedHidden": 1, "savedCell": 1}

// A statement computes a formula for each element.
type statement struct {
	to, from []place
	compute  func(x []*term) *term
}

func (a statement) formula() formula { return formula{compute: a.compute} }

func assign(to place, compute func(x []*term) *term, from ...place) statement {
	return statement{[]place{to}, from, compute}
}

func move(to, from place) statement { return assign(to, func(x []*term) *term { return x[0] }, from) }

// A stage is one loop over the elements.
type stage []statement

// cells emits the work of kernel.Scan.LSTM and LSTMGradient on one row, with the same steps.
func (x x86) cells() {
	one := func(field string) place { return place{field, 0} }
	h, c, spare, outputs, savedCell := one("hidden"), one("memory"), one("spare"), one("outputs"), one("savedCell")
	i, f, g, o := place{"gates", 0}, place{"gates", 1}, place{"gates", 2}, place{"gates", 3}
	nextCell := func(x []*term) *term { return add.of(mul.of(x[0], x[1]), mul.of(x[2], x[3])) }

	var forward []stage
	for k, function := range []func(*term) *term{sigmoid, sigmoid, tanh, sigmoid} {
		ofSum := func(x []*term) *term { return function(add.of(x[0], x[1])) }
		forward = append(forward, stage{assign(place{"gates", k}, ofSum, place{"inputs", k}, place{"product", k})})
	}
	x.cell("lstm", append(forward,
		stage{move(one("savedHidden"), h), move(savedCell, c), assign(c, nextCell, f, c, i, g)},
		stage{{[]place{h, outputs}, []place{o, c}, func(x []*term) *term { return mul.of(x[0], tanh(x[1])) }}},
	))

	di, df, dg, do := place{"product", 0}, place{"product", 1}, place{"product", 2}, place{"product", 3}
	rest := stage{
		assign(h, func(x []*term) *term { return add.of(x[0], x[1]) }, outputs, h),
		assign(do, throughSigmoid, h, spare, o),
		assign(c, func(x []*term) *term { return add.of(x[3], throughTanh(x)) }, h, o, spare, c),
		assign(di, throughSigmoid, c, g, i),
		assign(df, throughSigmoid, c, savedCell, f),
		assign(dg, throughTanh, c, i, g),
		assign(c, func(x []*term) *term { return flushDenormals(single, mul.of(x[0], x[1])) }, c, f),
	}
	for k := range 4 { // last, since the inputs' gradient may lie where the gates do
		rest = append(rest, move(place{"inputs", k}, place{"product", k}))
	}
	x.cell("lstmGradient", []stage{{assign(spare, func(x []*term) *term { return tanh(nextCell(x)) }, f, savedCell, i, g)}, rest})
}

// cell emits the stages. The first to touch a place in a sequence also asks for that of the row that comes next.
func (x x86) cell(name string, stages []stage) {
	x.install("set.%s = %s", name, x.begin(name, "job *cellJob"))
	job := fields("cellJob")
	var fetched []place
	for number, s := range stages {
		ways, known := 4, len(fetched)
		for _, a := range s {
			ways = min(ways, x.ways(a.formula()))
			for _, p := range slices.Concat(a.from, a.to) {
				if sequenceWidths[p.field] > 0 && !slices.Contains(fetched, p) {
					fetched = append(fetched, p)
				}
			}
		}
		left, offsets := copyOf(job("width")), []reg.Register{copyOf(U32(0))}
		for len(offsets) < 4 {
			next := copyOf(offsets[len(offsets)-1])
			ADDQ(left, next)
			offsets = append(offsets, next)
		}
		at := func(p place) Mem { return Mem{Base: copyOf(job(p.field)), Index: offsets[p.index], Scale: 1} }
		for _, count := range slices.Compact([]int{ways, 1}) {
			repeat(fmt.Sprintf("stage%dBy%d", number, count), left, count*x.bytes, func() {
				for _, p := range fetched[known:] {
					ahead := at(p)
					LEAQ(Mem{Base: ahead.Base, Index: copyOf(job("ahead")), Scale: sequenceWidths[p.field]}, ahead.Base)
					for line := 0; line < count*x.bytes; line += 64 {
						PREFETCHT1(ahead.Offset(line))
					}
				}
				for _, a := range s {
					x.statement(a, count, at)
				}
				for _, offset := range offsets {
					ADDQ(U32(count*x.bytes), offset)
				}
			})
		}
	}
	finish()
}

func (x x86) statement(a statement, count int, at func(place) Mem) {
	var from Mem
	results := x.compute(a.formula(), single, count, func(operand, vector int) reg.VecVirtual {
		if vector == 0 {
			from = at(a.from[operand])
		}
		return x.load(from.Offset(vector * x.bytes))
	})
	for _, p := range a.to {
		to := at(p)
		for vector, result := range results {
			VMOVUPS(result, to.Offset(vector*x.bytes))
		}
	}
}
