package main

import (
	"fmt"
	"slices"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// A columnFormula is the body of a kernel.columnLoop for float32 elements. It gives the bits of kernel.portableColumns.
type columnFormula struct {
	kind string
	precision
	factors int // how many of their rows it takes
	body    []assignment
}

// An assignment sets a variable to a formula of the others.
type assignment struct{ to, value *term }

// The variables, of which the factors come last.
const (
	xVariable = iota
	gVariable
	outVariable
	normalVariable
	yVariable
	halfVariable // which holds ½
	firstSum
	secondSum
	firstFactor
)

func variable(index int) *term { return &term{index: index} }

func columnFormulas() []columnFormula {
	x, g, out, normal, y := variable(xVariable), variable(gVariable), variable(outVariable), variable(normalVariable), variable(yVariable)
	factor := func(row int) *term { return variable(firstFactor + row) }
	scale, pivot := factor(0), factor(1)
	halfMean, residue, inverse, weight, bias := factor(0), factor(1), factor(2), factor(3), factor(4)
	low, high, meanProduct, meanGradient, reciprocal := factor(5), factor(6), factor(7), factor(8), factor(9)
	addTo := func(sum int, value *term) assignment { return assignment{variable(sum), add.of(variable(sum), value)} }

	forward := []assignment{
		{normal, mul.of(sub.of(sub.of(mul.of(x, variable(halfVariable)), halfMean), residue), inverse)},
		{y, add.of(mul.of(normal, weight), bias)},
	}
	masked := slices.Concat(forward, []assignment{{g, pick.of(lessEqual.of(y, low), number(0), pick.of(lessEqual.of(high, y), number(0), g))}})
	centered := sub.of(mul.of(g, weight), add.of(mul.of(normal, meanProduct), meanGradient))
	return []columnFormula{
		{"sumPowers", double, 2, []assignment{{y, sub.of(mul.of(x, scale), pivot)}, addTo(firstSum, y), addTo(secondSum, mul.of(y, y))}},
		{"scaleColumns", single, 7, slices.Concat(forward, []assignment{{out, pick.of(less.of(y, low), low, pick.of(less.of(high, y), high, y))}})},
		{"sumGradients", single, 7, slices.Concat(masked, []assignment{addTo(firstSum, mul.of(g, normal)), addTo(secondSum, g)})},
		{"inputGradient", single, 10, slices.Concat(masked, []assignment{{out, mul.of(centered, reciprocal)}})},
	}
}

func (a assignment) formula() formula {
	return formula{compute: func([]*term) *term { return a.value }}
}

func (f columnFormula) sets(index int) bool {
	return slices.ContainsFunc(f.body, func(a assignment) bool { return a.to.index == index })
}

// streams returns the job's fields that the loop walks through, in the order of their variables.
func (f columnFormula) streams() map[int]string {
	streams := map[int]string{xVariable: "x"}
	if f.sets(gVariable) {
		streams[gVariable] = "g"
	}
	if f.sets(outVariable) {
		streams[outVariable] = "out"
	}
	return streams
}

// vectors returns how many of its own the loop makes of one vector of float32.
func (f columnFormula) vectors() int { return f.size / single.size }

// sums returns how many rows of them it has.
func (f columnFormula) sums() int {
	if f.sets(firstSum) {
		return 2
	}
	return 0
}

func (x x86) columns() {
	for _, f := range columnFormulas() {
		x.install("set.columns[%s] = %s", f.kind, x.begin(f.kind, "job *columnJob"))
		x.columnLoop(f)
	}
}

// columnLoop jumps about within its block, which the hardware cannot foresee. So it asks for the next block as it goes.
func (x x86) columnLoop(f columnFormula) {
	job := fields("columnJob")
	width, column, ahead := copyOf(job("width")), copyOf(job("first")), copyOf(job("rows"))
	IMULQ(width, ahead)
	var streams [outVariable + 1]reg.Register
	for i := range streams {
		if name, ok := f.streams()[i]; ok {
			streams[i] = copyOf(job(name))
		}
	}
	half := x.constant(number(0.5), f.precision)
	variables := make([]map[int]reg.VecVirtual, f.vectors())
	for i := range variables {
		variables[i] = map[int]reg.VecVirtual{halfVariable: half}
	}
	eachInTable := func(field string, first, rows int, visit func(own map[int]reg.VecVirtual, index int, place Mem)) {
		table := copyOf(job(field))
		for row := range rows {
			for i, own := range variables {
				visit(own, first+row, Mem{Base: table, Index: column, Scale: uint8(f.size), Disp: i * x.bytes})
			}
			LEAQ(Mem{Base: table, Index: width, Scale: uint8(f.size)}, table)
		}
	}
	load := func(own map[int]reg.VecVirtual, index int, place Mem) { own[index] = x.load(place) }

	Label("columns")
	eachInTable("factors", firstFactor, f.factors, load)
	eachInTable("sums", firstSum, f.sums(), load)
	element := copyOf(column)
	at := func(stream int, index reg.Register) Mem { return Mem{Base: streams[stream], Index: index, Scale: 4} }
	countDown("row", copyOf(job("rows")), func() {
		for i, stream := range streams {
			if stream != nil {
				PREFETCHT0(at(i, ahead))
			}
		}
		for i, own := range variables {
			own[xVariable] = x.vector()
			choose(f.precision, VMOVUPS, VCVTPS2PD)(at(xVariable, element).Offset(i*x.bytes/2), own[xVariable])
			if f.sets(gVariable) {
				own[gVariable] = x.load(at(gVariable, element))
			}
			x.assign(f, own)
			if f.sets(outVariable) {
				VMOVUPS(own[outVariable], at(outVariable, element))
			}
		}
		ADDQ(width, element)
		ADDQ(U8(x.bytes/4), ahead)
	})
	eachInTable("sums", firstSum, f.sums(), func(own map[int]reg.VecVirtual, index int, place Mem) { VMOVUPS(own[index], place) })
	ADDQ(U8(x.bytes/4), column)
	CMPQ(column, job("stop"))
	JL(LabelRef("columns"))
	finish()
}

// assign emits the body. Only the sums have to keep their registers.
func (x x86) assign(f columnFormula, variables map[int]reg.VecVirtual) {
	for _, a := range f.body {
		values := map[*term]reg.Register{}
		for _, t := range a.formula().steps() {
			if t.op == operand {
				values[t] = variables[t.index]
			} else {
				values[t] = x.emit(t, f.precision, values)
			}
		}
		if a.to.index >= firstSum {
			VMOVAPS(values[a.value], variables[a.to.index])
		} else {
			variables[a.to.index] = values[a.value].(reg.VecVirtual)
		}
	}
}

func (n *neon) columns() {
	for _, f := range columnFormulas() {
		n.install("set.columns[%s] = %s", f.kind, n.begin(f.kind, "job *columnJob", 8))
		n.columnLoop(f)
	}
}

// columnLoop has the job in R0, the column in R1, the width in R2 and the rows left in R3. R10 on walk down the streams,
// and R13 on through their next blocks. The first registers are for terms, and the last holds 0.
func (n *neon) columnLoop(f columnFormula) {
	const terms, zero = 8, 31
	register := func(vector, index int) int { return terms + vector*(firstFactor+f.factors) + index }
	eachStream := func(visit func(index int, field string)) {
		for i := range outVariable + 1 {
			if field, ok := f.streams()[i]; ok {
				visit(i, field)
			}
		}
	}
	eachInTable := func(field string, first, rows int, move string) {
		n.emit("MOVD columnJob_%s(R0), R4; ADD R1<<%d, R4", field, 1+f.vectors())
		for row := range rows {
			for vector := range f.vectors() {
				n.emit(move, register(vector, first+row), fmt.Sprintf("%d(R4)", vector*neonBytes))
			}
			n.emit("ADD R2<<%d, R4", 1+f.vectors())
		}
	}
	n.emit("MOVD job+0(FP), R0; MOVD columnJob_first(R0), R1; MOVD columnJob_width(R0), R2; LSL $2, R2, R5; MOVD columnJob_rows(R0), R3")
	n.constant(number(0.5), f.precision, register(0, halfVariable))
	n.constant(number(0), f.precision, zero)
	eachStream(func(i int, field string) { n.emit("MOVD columnJob_%s(R0), R4; MADD R3, R4, R5, R%d", field, 13+i) })

	n.emit("columns:")
	eachInTable("factors", firstFactor, f.factors, "FMOVQ %[2]s, F%[1]d")
	eachInTable("sums", firstSum, f.sums(), "FMOVQ %[2]s, F%[1]d")
	eachStream(func(i int, field string) { n.emit("MOVD columnJob_%s(R0), R%d; ADD R1<<2, R%[2]d", field, 10+i) })
	n.emit("MOVD columnJob_rows(R0), R3; row:")
	eachStream(func(i int, _ string) {
		n.emit("PRFM (R%d), PLDL1KEEP; ADD $%d, R%[1]d", 13+i, neonBytes)
		if i != outVariable {
			n.emit("VLD1.P (R%d)(R5), [V%d.B16]", 10+i, register(0, i))
		}
	})
	if f.precision == double {
		n.encode(encoding{"fcvtl2", 0x4e217800}, double, register(1, xVariable), register(0, xVariable))
		n.encode(encoding{"fcvtl", 0x0e217800}, double, register(0, xVariable), register(0, xVariable))
	}
	for vector := range f.vectors() {
		for _, a := range f.body {
			result := n.formula(a.formula(), f.precision, terms, func(t *term) int {
				return map[opcode]int{operand: register(vector, t.index), constant: zero}[t.op]
			})
			n.emit("VMOV V%d.B16, V%d.B16", result, register(vector, a.to.index))
		}
	}
	if f.sets(outVariable) {
		n.emit("VST1.P [V%d.B16], (R%d)(R5)", register(0, outVariable), 10+outVariable)
	}
	n.emit("SUBS $1, R3; BNE row")
	eachInTable("sums", firstSum, f.sums(), "FMOVQ F%d, %s")
	n.emit("ADD $%d, R1; MOVD columnJob_stop(R0), R4; CMP R4, R1; BLT columns; RET", neonBytes/4)
}
