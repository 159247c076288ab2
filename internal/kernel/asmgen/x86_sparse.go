package main

import (
	"fmt"
	"strings"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// As in package kernel.
const (
	sparseDepth = 64
	sparseBytes = 384
)

// sparse emits the loops that skip the zeros of a.
func (x x86) sparse() {
	var names []string
	for vectors := 1; vectors*x.bytes <= sparseBytes; vectors++ {
		names = append(names, x.begin(fmt.Sprintf("sparse%d", vectors), "job *sparseJob"))
		x.sparseRows(vectors)
	}
	x.install("set.tilers[tensor.Float32].sparse = []sparseLoop{\n%s,\n}", strings.Join(names, ", "))
	density := 0.6
	if x.wide() { // a row then has too few sums to hide the latency of each
		density = 0.4
	}
	x.install("set.tilers[tensor.Float32].sparseBelow = %v", density)
}

// sparseRows emits a kernel.sparseLoop.
func (x x86) sparseRows(vectors int) {
	const aAhead, cAhead = 4, 2 // rows that are prefetched
	job := fields("sparseJob")
	a, b, c, start := copyOf(job("a")), copyOf(job("b")), copyOf(job("c")), copyOf(job("start"))
	aRow, cRow, rows := copyOf(job("aRow")), copyOf(job("cRow")), copyOf(job("rows"))
	sums := make([]reg.VecVirtual, vectors)
	for i := range sums {
		sums[i] = x.vector()
	}
	each := func(row reg.Register, visit func(sum reg.VecVirtual, place Mem)) {
		for i, sum := range sums {
			visit(sum, Mem{Base: row, Disp: i * x.bytes})
		}
	}
	addTo := func(sum reg.VecVirtual, place Mem) { VADDPS(place, sum, sum) }

	// Each row's mask is made during the row before, so that nothing waits for it.
	next := GP64()
	x.nonzeros(Mem{Base: a}, next)
	countDown("row", rows, func() {
		mask := copyOf(next)
		ORQ(job("forced"), mask)
		ANDQ(job("levels"), mask)
		CMPQ(rows, U8(1))
		JE(LabelRef("sum"))
		x.nonzeros(Mem{Base: a, Index: aRow, Scale: 1}, next)
		for line := 0; line <= sparseDepth*single.size; line += 64 {
			PREFETCHT0(Mem{Base: a, Index: aRow, Scale: aAhead, Disp: line})
		}

		Label("sum")
		each(start, func(sum reg.VecVirtual, place Mem) { VMOVUPS(place, sum) })
		x.sparseTerms(sums, a, b, copyOf(mask))
		Comment("A skipped term might have turned a negative zero positive. Such a row is done again, with all its terms.")
		x.testNegativeZero(sums)
		JZ(LabelRef("exact"))
		CMPQ(mask, job("levels"))
		MOVQ(job("levels"), mask)
		JNE(LabelRef("sum"))
		Label("exact")

		job.when("add", CMPB, func() { each(c, addTo) })
		job.when("bias", CMPQ, func() { each(copyOf(job("bias")), addTo) })
		job.when("relu", CMPB, func() { x.relu(single, sums) })
		each(c, func(sum reg.VecVirtual, place Mem) { VMOVUPS(sum, place) })
		ADDQ(aRow, a)
		ADDQ(cRow, c)
		ADDQ(job("startRow"), start)
		later := GP64()
		LEAQ(Mem{Base: c, Index: cRow, Scale: cAhead}, later)
		for line := 0; line < vectors*x.bytes; line += 64 {
			prefetchToWrite(Mem{Base: later, Disp: line})
		}
	})
	finish()
}

// sparseTerms adds the product of each level in the mask, lowest first, and so empties the mask.
func (x x86) sparseTerms(sums []reg.VecVirtual, a, b, mask reg.Register) {
	panel := 2 * x.bytes
	TESTQ(mask, mask)
	JZ(LabelRef("termDone"))
	Label("term")
	level := GP64()
	TZCNTQ(mask, level)
	element := x.broadcast(single, Mem{Base: a, Index: level, Scale: uint8(single.size)})
	IMUL3Q(U32(panel), level, level)
	ADDQ(b, level)
	for i, sum := range sums {
		VFMADD231PS(Mem{Base: level, Disp: i/2*sparseDepth*panel + i%2*x.bytes}, element, sum)
	}
	BLSRQ(mask, mask)
	JNZ(LabelRef("term"))
	Label("termDone")
}

// nonzeros sets a bit of the mask for each of sparseDepth elements that is not a zero.
func (x x86) nonzeros(first Mem, mask reg.GPVirtual) {
	const notEqual = 4 // which holds for a NaN
	zero := x.zero()
	compare := func(vector int) reg.Register {
		result := x.mask()
		VCMPPS(U8(notEqual), first.Offset(vector*x.bytes), zero, result)
		return result
	}
	high := GP64()
	for half, bits := range []reg.GPVirtual{mask, high} {
		if x.wide() {
			both := compare(2 * half)
			KUNPCKWD(both, compare(2*half+1), both)
			KMOVD(both, bits.As32())
			continue
		}
		low, upper, order := compare(4*half), compare(4*half+2), x.vector()
		VPACKSSDW(compare(4*half+1), low, low)
		VPACKSSDW(compare(4*half+3), upper, upper)
		VPACKSSWB(upper, low, low)
		VPMOVZXBD(constantOf(0x0703060205010400), order) // packing has interleaved the vectors' halves
		VPERMD(low, order, low)
		VPMOVMSKB(low, bits.As32())
	}
	SHLQ(U8(32), high)
	ORQ(high, mask)
}

// testNegativeZero clears the zero flag if any lane holds one. As an integer it is the least there is, and the only one
// whose absolute value is negative.
func (x x86) testNegativeZero(vectors []reg.VecVirtual) {
	least := x.zero()
	for _, v := range vectors {
		VPMINSD(v, least, least)
	}
	VPABSD(least, least)
	if !x.wide() {
		VTESTPS(least, least)
		return
	}
	signs := K()
	VPMOVD2M(least, signs)
	KORTESTW(signs, signs)
}
