package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// flaws emits a routine that looks for elements that are not finite. Zero times any of those is a NaN, which then sticks.
func (x x86) flaws(p precision) {
	const blockBytes = 128
	x.install("set.flaws[tensor.%s] = %s", p.name, x.begin("flaws"+p.name, "found *bool, data *byte, blocks int"))
	data, zero := param("data"), x.zero()
	sums := make([]reg.VecVirtual, blockBytes/x.bytes)
	for i := range sums {
		sums[i] = x.zero()
	}
	countDown("block", param("blocks"), func() {
		for i, sum := range sums {
			if i*x.bytes%64 == 0 {
				PREFETCHT0(Mem{Base: data, Disp: i*x.bytes + lookAhead})
			}
			choose(p, VFMADD231PS, VFMADD231PD)(Mem{Base: data, Disp: i * x.bytes}, zero, sum)
		}
		ADDQ(U32(blockBytes), data)
	})
	for _, sum := range sums[1:] {
		VORPS(sum, sums[0], sums[0])
	}
	VPTEST(sums[0], sums[0])
	JZ(LabelRef("done"))
	MOVB(U8(1), Mem{Base: param("found")})
	Label("done")
	finish()
}
