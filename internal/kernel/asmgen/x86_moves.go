package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

func (x x86) widenBytes() {
	x.install("set.uint8ToFloat32 = %s", x.begin("uint8ToFloat32", loopParameters))
	dst, a, n := param("dst"), param("a"), param("n")
	repeat("vectors", n, 8, func() {
		v := YMM()
		VPMOVZXBD(Mem{Base: a}, v)
		VCVTDQ2PS(v, v)
		VMOVUPS(v, Mem{Base: dst})
		ADDQ(U8(8), a)
		ADDQ(U8(x.bytes), dst)
	})
	repeat("rest", n, 1, func() {
		element, v := GP32(), XMM()
		MOVBLZX(Mem{Base: a}, element)
		VMOVD(element, v)
		VCVTDQ2PS(v, v)
		VMOVSS(v, Mem{Base: dst})
		INCQ(a)
		ADDQ(U8(4), dst)
	})
	finish()
}

func (x x86) widenBFloat16() {
	x.install("set.bfloat16ToFloat32 = %s", x.begin("bfloat16ToFloat32", loopParameters))
	dst, a, n := param("dst"), param("a"), param("n")
	repeat("lines", n, 32, func() {
		PREFETCHT0(Mem{Base: a, Disp: lookAhead})
		for vector := range 4 {
			v := YMM()
			VPMOVZXWD(Mem{Base: a, Disp: vector * x.bytes / 2}, v)
			VPSLLD(U8(16), v, v)
			VMOVUPS(v, Mem{Base: dst, Disp: vector * x.bytes})
		}
		ADDQ(U8(64), a)
		ADDQ(U32(128), dst)
	})
	repeat("rest", n, 1, func() {
		element := GP32()
		MOVWLZX(Mem{Base: a}, element)
		SHLL(U8(16), element)
		MOVL(element, Mem{Base: dst})
		ADDQ(U8(2), a)
		ADDQ(U8(4), dst)
	})
	finish()
}

// stream emits a copy of whole cache lines, to an aligned dst, that bypasses the cache.
func (x x86) stream() {
	x.install("set.stream = %s", x.begin("stream", "dst, src *byte, lines int"))
	dst, src := param("dst"), param("src")
	countDown("line", param("lines"), func() {
		for offset := 0; offset < 64; offset += x.bytes {
			VMOVNTDQ(x.load(Mem{Base: src, Disp: offset}), Mem{Base: dst, Disp: offset})
		}
		ADDQ(U8(64), src)
		ADDQ(U8(64), dst)
	})
	SFENCE()
	finish()
}

// transposeStrip emits a routine that turns as many rows of 4-byte elements as a vector has lanes into columns.
func (x x86) transposeStrip() {
	lanes := x.bytes / 4
	x.install("set.transposers = append(set.transposers, transposer{%d, %s})", lanes,
		x.begin("transposeStrip", "dst, src *byte, dstStride, srcStride, columns int"))
	dst, dstStride := param("dst"), param("dstStride")
	src := newStrided(param("srcStride")).from(param("src"), lanes)
	repeat("block", param("columns"), 4, func() {
		x.turn(src.row, func(_ int, column reg.VecVirtual) {
			VMOVUPS(column, Mem{Base: dst})
			ADDQ(dstStride, dst)
		})
		src.advance(U8(16))
	})
	finish()
}

// turn takes four 4-byte elements from each of as many rows as a vector has lanes, and yields them as four columns.
// Loading each 16 bytes straight into their place leaves only 4x4 blocks to shuffle.
func (x x86) turn(row func(i int) Mem, yield func(i int, column reg.VecVirtual)) {
	var rows, pairs [4]reg.VecVirtual
	for i := range rows {
		rows[i], pairs[i] = x.vector(), x.vector()
		if !x.wide() {
			VBROADCASTF128(row(i), rows[i])
			VINSERTF128(U8(1), row(i+4), rows[i], rows[i])
			continue
		}
		VBROADCASTF32X4(row(i), rows[i])
		for quarter := 1; quarter < 4; quarter++ {
			VINSERTF32X4(U8(quarter), row(i+4*quarter), rows[i], rows[i])
		}
	}
	VUNPCKLPS(rows[1], rows[0], pairs[0])
	VUNPCKHPS(rows[1], rows[0], pairs[2])
	VUNPCKLPS(rows[3], rows[2], pairs[1])
	VUNPCKHPS(rows[3], rows[2], pairs[3])
	for i, interleave := range []func(...Op){VUNPCKLPD, VUNPCKHPD, VUNPCKLPD, VUNPCKHPD} {
		column := x.vector()
		interleave(pairs[i|1], pairs[i&^1], column)
		yield(i, column)
	}
}
