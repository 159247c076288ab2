package main

import (
	"fmt"
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const loopSignature = "func(dst, a, b, c *byte, n, repeated int)"

// Predicates of VCMPPS.
const (
	unordered    = U8(3)
	notLessEqual = U8(6)
)

// elementwise emits a kernel.loop. The body turns its operands into a result, which it leaves in x[0].
// The last few elements go through the same body one by one, so a result never depends on its position.
func elementwise(name string, p precision, arity int, body func(x []reg.VecVirtual)) {
	TEXT(name+"AVX2", NOSPLIT, loopSignature)
	dst, n, repeated := param("dst"), param("n"), param("repeated")
	var sources, steps []reg.Register
	for i, operand := range []string{"a", "b", "c"}[:arity] {
		source, step := param(operand), GP64()
		MOVQ(U32(p.size), step)
		TESTQ(U32(1<<i), repeated)
		JZ(LabelRef(operand + "Ready"))
		Comment("A repeated element is read from a vector of copies, with no step.")
		copies, v := AllocLocal(vectorBytes), YMM()
		p.broadcast(Mem{Base: source}, v)
		VMOVUPS(v, copies)
		LEAQ(copies, source)
		XORQ(step, step)
		Label(operand + "Ready")
		sources, steps = append(sources, source), append(steps, step)
	}
	load := func(elements int, move func(src, dst Op)) []reg.VecVirtual {
		x := make([]reg.VecVirtual, arity)
		for i, source := range sources {
			x[i] = YMM()
			move(Mem{Base: source}, x[i])
			LEAQ(Mem{Base: source, Index: steps[i], Scale: uint8(elements)}, source)
		}
		return x
	}
	lanes := vectorBytes / p.size
	repeat("vectors", n, lanes, func() {
		x := load(lanes, func(src, dst Op) { VMOVUPS(src, dst) })
		body(x)
		VMOVUPS(x[0], Mem{Base: dst})
		ADDQ(U8(vectorBytes), dst)
	})
	repeat("rest", n, 1, func() {
		x := load(1, p.broadcast)
		body(x)
		p.storeOne(x[0].AsX(), Mem{Base: dst})
		ADDQ(U8(p.size), dst)
	})
	finish()
}

func binary(instruction func(...Op)) func([]reg.VecVirtual) {
	return func(x []reg.VecVirtual) { instruction(x[1], x[0], x[0]) }
}

func arithmetic(p precision) {
	elementwise("add"+p.name, p, 2, binary(p.add))
	elementwise("sub"+p.name, p, 2, binary(p.sub))
	elementwise("mul"+p.name, p, 2, binary(p.mul))
	elementwise("div"+p.name, p, 2, binary(p.div))
	elementwise("maximum"+p.name, p, 2, extreme(p, p.max, VANDPS))
	elementwise("minimum"+p.name, p, 2, extreme(p, p.min, VORPS))
	elementwise("sqrt"+p.name, p, 1, func(x []reg.VecVirtual) { p.sqrt(x[0], x[0]) })
	// With a NaN, the instruction returns the operand that Go's syntax lists first.
	elementwise("relu"+p.name, p, 1, func(x []reg.VecVirtual) { p.max(x[0], zeroVector(), x[0]) })
	elementwise("reluGradient"+p.name, p, 2, func(x []reg.VecVirtual) {
		p.compare(notLessEqual, zeroVector(), x[1], x[1])
		VANDPS(x[1], x[0], x[0])
	})
	// Not fused, so that it gives the bits of a product followed by a sum.
	elementwise("mulAdd"+p.name, p, 3, func(x []reg.VecVirtual) {
		p.mul(x[1], x[0], x[0])
		p.add(x[2], x[0], x[0])
	})
}

// extreme follows Go's max and min. Picking in both orders and merging settles the sign of zero, and the
// comparison's mask is a NaN.
func extreme(p precision, pick, merge func(...Op)) func([]reg.VecVirtual) {
	return func(x []reg.VecVirtual) {
		nan, swapped := YMM(), YMM()
		p.compare(unordered, x[1], x[0], nan)
		pick(x[0], x[1], swapped)
		pick(x[1], x[0], x[0])
		merge(swapped, x[0], x[0])
		VORPS(nan, x[0], x[0])
	}
}

func integerSums() {
	elementwise("addInt32", single, 2, binary(VPADDD))
	elementwise("addInt64", double, 2, binary(VPADDQ))
}

var constants = map[uint32]Mem{}

// splat loads a vector of one float32.
func splat(value float32) reg.VecVirtual {
	bits := math.Float32bits(value)
	if _, declared := constants[bits]; !declared {
		constants[bits] = ConstData(fmt.Sprintf("const%08x", bits), U32(bits))
	}
	v := YMM()
	VBROADCASTSS(constants[bits], v)
	return v
}

// exp takes the steps of kernel.exp32, which explains them.
func exp() {
	const ln2High = 355.0 / 512
	elementwise("expFloat32", single, 1, func(x []reg.VecVirtual) {
		r, n, term := x[0], YMM(), YMM()
		VMAXPS(r, splat(-104), r)
		VMINPS(r, splat(89), r)
		VMULPS(splat(math.Log2E), r, n)
		VROUNDPS(U8(0), n, n)
		for _, part := range []float32{ln2High, math.Ln2 - ln2High} {
			VMULPS(splat(part), n, term)
			VSUBPS(term, r, r)
		}
		series := splat(1.0 / 5040)
		for _, coefficient := range []float32{1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 1.0 / 2, 1, 1} {
			VMULPS(r, series, series)
			VADDPS(splat(coefficient), series, series)
		}
		half, one := YMM(), splat(1)
		VCVTPS2DQ(n, n)
		VPSRAD(U8(1), n, half)
		VPSUBD(half, n, n)
		for _, exponent := range []reg.VecVirtual{half, n} {
			VPSLLD(U8(23), exponent, exponent)
			VPADDD(one, exponent, exponent)
			VMULPS(exponent, series, series)
		}
		VMOVAPS(series, r)
	})
}

func widenBytes() {
	TEXT("uint8ToFloat32AVX2", NOSPLIT, loopSignature)
	dst, a, n := param("dst"), param("a"), param("n")
	repeat("vectors", n, 8, func() {
		v := YMM()
		VPMOVZXBD(Mem{Base: a}, v)
		VCVTDQ2PS(v, v)
		VMOVUPS(v, Mem{Base: dst})
		ADDQ(U8(8), a)
		ADDQ(U8(vectorBytes), dst)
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

// stream emits a copy of whole cache lines, to an aligned dst, that bypasses the cache.
func stream() {
	TEXT("streamAVX2", NOSPLIT, "func(dst, src *byte, lines int)")
	dst, src, lines := param("dst"), param("src"), param("lines")
	repeat("line", lines, 1, func() {
		for offset := 0; offset < 2*vectorBytes; offset += vectorBytes {
			v := YMM()
			VMOVDQU(Mem{Base: src, Disp: offset}, v)
			VMOVNTDQ(v, Mem{Base: dst, Disp: offset})
		}
		ADDQ(U8(2*vectorBytes), src)
		ADDQ(U8(2*vectorBytes), dst)
	})
	SFENCE()
	finish()
}
