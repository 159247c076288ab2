// Command asmgen writes the AVX2 kernels of package kernel. Run it with `go generate ./internal/kernel`.
package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const vectorBytes = 32

// A precision gives one name to the float32 and float64 forms of each instruction.
type precision struct {
	name                         string
	size                         int
	broadcast                    func(src, dst Op)
	storeOne, add, sub, mul, div func(...Op)
	max, min, sqrt, fma, compare func(...Op)
}

var (
	single = precision{
		"Float32", 4, func(src, dst Op) { VBROADCASTSS(src, dst) },
		VMOVSS, VADDPS, VSUBPS, VMULPS, VDIVPS, VMAXPS, VMINPS, VSQRTPS, VFMADD231PS, VCMPPS,
	}
	double = precision{
		"Float64", 8, func(src, dst Op) { VBROADCASTSD(src, dst) },
		VMOVSD, VADDPD, VSUBPD, VMULPD, VDIVPD, VMAXPD, VMINPD, VSQRTPD, VFMADD231PD, VCMPPD,
	}
)

func main() {
	ConstraintExpr("!purego")
	for _, p := range []precision{single, double} {
		arithmetic(p)
		for rows := 1; rows <= tileRows; rows++ {
			tiles(p, rows)
		}
	}
	integerSums()
	exp()
	widenBytes()
	stream()
	packPanels()
	transposeStrip()
	Generate()
}

func param(name string) reg.Register { return Load(Param(name), GP64()) }

func copyOf(r reg.Register) reg.Register {
	c := GP64()
	MOVQ(r, c)
	return c
}

func zeroVector() reg.VecVirtual {
	v := YMM()
	VXORPS(v, v, v)
	return v
}

// repeat emits body in a loop that runs count/step times, and leaves the remainder in count.
func repeat(name string, count reg.Register, step int, body func()) {
	CMPQ(count, U32(step))
	JL(LabelRef(name + "Done"))
	Label(name)
	body()
	SUBQ(U32(step), count)
	CMPQ(count, U32(step))
	JGE(LabelRef(name))
	Label(name + "Done")
}

func finish() {
	VZEROUPPER()
	RET()
}
