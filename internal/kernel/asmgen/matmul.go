package main

import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// Twelve sums, two vectors of B and two broadcasts of A fill the sixteen registers.
const (
	tileRows   = 6
	panelBytes = 2 * vectorBytes
	unroll     = 4
)

// strided addresses up to nine rows with one pointer for every three.
type strided struct {
	bases  []reg.Register
	stride reg.Register
}

func newStrided(first, stride reg.Register, rows int) strided {
	s := strided{[]reg.Register{copyOf(first)}, stride}
	for row := 3; row < rows; row += 3 {
		next := GP64()
		LEAQ(s.row(row-1), next)
		ADDQ(stride, next)
		s.bases = append(s.bases, next)
	}
	return s
}

func (s strided) row(i int) Mem {
	if i%3 == 0 {
		return Mem{Base: s.bases[i/3]}
	}
	return Mem{Base: s.bases[i/3], Index: s.stride, Scale: uint8(i % 3)}
}

func (s strided) advance(bytes int) {
	for _, base := range s.bases {
		ADDQ(U32(bytes), base)
	}
}

// tiles emits a kernel.tileLoop for the given number of rows.
func tiles(p precision, rows int) {
	TEXT(fmt.Sprintf("tiles%d%sAVX2", rows, p.name), NOSPLIT,
		"func(c, a, b *byte, cStride, aStride, depth, panels int, accumulate bool)")
	c := newStrided(param("c"), param("cStride"), rows)
	aFirst, aStride, b, panels := param("a"), param("aStride"), param("b"), param("panels")
	accumulate := Load(Param("accumulate"), GP8())
	sums := make([]reg.VecVirtual, 2*rows)
	for i := range sums {
		sums[i] = YMM()
	}
	inC := func(i int) Mem { return c.row(i / 2).Offset(i % 2 * vectorBytes) }

	repeat("panel", panels, 1, func() {
		for row := range rows {
			PREFETCHT0(c.row(row).Offset(2*panelBytes - 1))
		}
		for _, sum := range sums {
			VXORPS(sum, sum, sum)
		}
		TESTB(accumulate, accumulate)
		JZ(LabelRef("started"))
		for i, sum := range sums {
			VMOVUPS(inC(i), sum)
		}
		Label("started")
		a, depth := newStrided(aFirst, aStride, rows), param("depth")
		for _, steps := range []int{unroll, 1} {
			repeat(fmt.Sprint("by", steps), depth, steps, func() { multiplyAdd(p, sums, a, b, steps) })
		}
		for i, sum := range sums {
			VMOVUPS(sum, inC(i))
		}
		c.advance(panelBytes)
	})
	finish()
}

func multiplyAdd(p precision, sums []reg.VecVirtual, a strided, b reg.Register, steps int) {
	for step := range steps {
		left, right := YMM(), YMM()
		VMOVUPS(Mem{Base: b, Disp: step * panelBytes}, left)
		VMOVUPS(Mem{Base: b, Disp: step*panelBytes + vectorBytes}, right)
		for row := range len(sums) / 2 {
			element := YMM()
			p.broadcast(a.row(row).Offset(step*p.size), element)
			p.fma(left, element, sums[2*row])
			p.fma(right, element, sums[2*row+1])
		}
	}
	a.advance(steps * p.size)
	ADDQ(U32(steps*panelBytes), b)
}

// packPanels emits a routine that copies a few rows of B into each of several panels.
func packPanels() {
	TEXT("packPanelsAVX2", NOSPLIT, "func(dst, src *byte, panelStride, srcStride, rows, panels int)")
	dst, src := param("dst"), param("src")
	panelStride, srcStride, panels := param("panelStride"), param("srcStride"), param("panels")
	repeat("panel", panels, 1, func() {
		to, from, rows := copyOf(dst), copyOf(src), param("rows")
		repeat("row", rows, 1, func() {
			for offset := 0; offset < panelBytes; offset += vectorBytes {
				v := YMM()
				VMOVUPS(Mem{Base: from, Disp: offset}, v)
				VMOVUPS(v, Mem{Base: to, Disp: offset})
			}
			ADDQ(U8(panelBytes), to)
			ADDQ(srcStride, from)
		})
		ADDQ(panelStride, dst)
		ADDQ(U8(panelBytes), src)
	})
	finish()
}

// transposeStrip emits a routine that turns 8 rows of 4-byte elements into 8 columns, 4 elements at a time.
func transposeStrip() {
	TEXT("transposeStripAVX2", NOSPLIT, "func(dst, src *byte, dstStride, srcStride, columns int)")
	dst, dstStride, columns := param("dst"), param("dstStride"), param("columns")
	src := newStrided(param("src"), param("srcStride"), 8)
	repeat("block", columns, 4, func() {
		var rows, pairs [4]reg.VecVirtual
		for i := range rows {
			rows[i], pairs[i] = YMM(), YMM()
			VMOVUPS(src.row(i), rows[i].AsX())
			VINSERTF128(U8(1), src.row(i+4), rows[i], rows[i])
		}
		VUNPCKLPS(rows[1], rows[0], pairs[0])
		VUNPCKLPS(rows[3], rows[2], pairs[1])
		VUNPCKHPS(rows[1], rows[0], pairs[2])
		VUNPCKHPS(rows[3], rows[2], pairs[3])
		for i, interleave := range []func(...Op){VUNPCKLPD, VUNPCKHPD, VUNPCKLPD, VUNPCKHPD} {
			column := YMM()
			interleave(pairs[i|1], pairs[i&^1], column)
			VMOVUPS(column, Mem{Base: dst})
			ADDQ(dstStride, dst)
		}
		src.advance(16)
	})
	finish()
}
