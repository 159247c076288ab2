package main

import (
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// A poolBody emits the work on one vector of channels of one pooled pixel. eachTap visits the window, last to first.
type poolBody func(pooled, chosen Mem, eachTap func(visit func(place Mem, tap reg.VecVirtual)))

func (x x86) pools() {
	x.pool("largest", func(pooled, chosen Mem, eachTap func(func(Mem, reg.VecVirtual))) {
		const unordered, greaterEqual = U8(3), U8(29)
		best, index := x.constant(number(math.Inf(-1)), single), x.zero()
		eachTap(func(place Mem, tap reg.VecVirtual) {
			value, wins, nan := x.load(place), YMM(), YMM()
			VCMPPS(greaterEqual, best, value, wins)
			VCMPPS(unordered, value, value, nan)
			VORPS(nan, wins, wins)
			VBLENDVPS(wins, value, best, best)
			VBLENDVPS(wins, tap, index, index)
		})
		VMOVUPS(best, pooled)
		VMOVUPS(index, chosen)
	})
	x.pool("addToChosen", func(pooled, chosen Mem, eachTap func(func(Mem, reg.VecVirtual))) {
		value, index := x.load(pooled), x.load(chosen)
		eachTap(func(place Mem, tap reg.VecVirtual) {
			share := YMM()
			VPCMPEQD(tap, index, share)
			VANDPS(value, share, share)
			VADDPS(place, share, share)
			VMOVUPS(share, place)
		})
	})
	x.pool("sumOfAll", func(pooled, _ Mem, eachTap func(func(Mem, reg.VecVirtual))) {
		sum := x.zero()
		eachTap(func(place Mem, _ reg.VecVirtual) { VADDPS(place, sum, sum) })
		VMOVUPS(sum, pooled)
	})
	x.pool("addToAll", func(pooled, _ Mem, eachTap func(func(Mem, reg.VecVirtual))) {
		value := x.load(pooled)
		eachTap(func(place Mem, _ reg.VecVirtual) {
			sum := YMM()
			VADDPS(place, value, sum)
			VMOVUPS(sum, place)
		})
	})
}

// pool emits a kernel.poolLoop for whole vectors of float32 channels.
func (x x86) pool(name string, body poolBody) {
	x.install("set.vectorPools[%s] = %s", name, x.begin(name, "job *poolJob"))
	job := fields("poolJob")
	image, pooled, chosen, taps := copyOf(job("image")), copyOf(job("pooled")), copyOf(job("chosen")), copyOf(job("taps"))
	minusOne, count := x.zero(), YMM()
	VPCMPEQD(minusOne, minusOne, minusOne)
	VPBROADCASTD(job("tapCount"), count)
	countDown("pixel", copyOf(job("pixels")), func() {
		channel := copyOf(job("firstChannel"))
		Label("channels")
		at := func(base reg.Register) Mem { return Mem{Base: base, Index: channel, Scale: 4} }
		body(at(pooled), at(chosen), func(visit func(Mem, reg.VecVirtual)) {
			window, left, tap := GP64(), copyOf(job("tapCount")), YMM()
			LEAQ(at(image), window)
			VMOVAPS(count, tap)
			countDown("tap", left, func() {
				VPADDD(minusOne, tap, tap)
				visit(Mem{Base: window, Index: copyOf(Mem{Base: taps, Index: left, Scale: 8, Disp: -8}), Scale: 4}, tap)
			})
		})
		ADDQ(U8(x.bytes/4), channel)
		CMPQ(channel, job("endChannel"))
		JL(LabelRef("channels"))
		LEAQ(Mem{Base: image, Index: copyOf(job("imageStep")), Scale: 4}, image)
		for _, pointer := range []reg.Register{pooled, chosen} {
			LEAQ(Mem{Base: pointer, Index: copyOf(job("channels")), Scale: 4}, pointer)
		}
	})
	finish()
}
