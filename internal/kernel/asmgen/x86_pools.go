package main

import (
	"math"
	"strings"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// A poolBody emits the work on one vector of channels of one pooled pixel. eachTap visits the window, last to first.
type poolBody func(pooled, chosen Mem, eachTap func(visit func(place Mem, tap reg.VecVirtual)))

func (x x86) pools() {
	var loops []string
	pool := func(kind string, body poolBody) {
		loops = append(loops, kind+": "+x.begin(kind, "job *poolJob"))
		x.pool(body)
	}
	pool("largest", x.largest)
	pool("addToChosen", x.toChosen(true))
	pool("setChosen", x.toChosen(false))
	pool("sumOfAll", func(pooled, _ Mem, eachTap func(func(Mem, reg.VecVirtual))) {
		sum := x.zero()
		eachTap(func(place Mem, _ reg.VecVirtual) { VADDPS(place, sum, sum) })
		VMOVUPS(sum, pooled)
	})
	pool("addToAll", func(pooled, _ Mem, eachTap func(func(Mem, reg.VecVirtual))) {
		value := x.load(pooled)
		eachTap(func(place Mem, _ reg.VecVirtual) {
			sum := x.vector()
			VADDPS(place, value, sum)
			VMOVUPS(sum, place)
		})
	})
	x.install("set.poolers = append(set.poolers, pooler{%d, [poolKinds]poolLoop{\n%s,\n}})", x.bytes/4, strings.Join(loops, ", "))
}

func (x x86) largest(pooled, chosen Mem, eachTap func(func(Mem, reg.VecVirtual))) {
	const unordered, greaterEqual = U8(3), U8(29)
	best, index := x.constant(number(math.Inf(-1)), single), x.zero()
	eachTap(func(place Mem, tap reg.VecVirtual) {
		value, wins, nan := x.load(place), x.mask(), x.mask()
		VCMPPS(greaterEqual, best, value, wins)
		VCMPPS(unordered, value, value, nan)
		if x.wide() {
			KORW(nan, wins, wins)
		} else {
			VORPS(nan, wins, wins)
		}
		x.pick(wins, value, best, best)
		x.pick(wins, tap, index, index)
	})
	VMOVUPS(best, pooled)
	VMOVUPS(index, chosen)
}

func (x x86) toChosen(accumulate bool) poolBody {
	return func(pooled, chosen Mem, eachTap func(func(Mem, reg.VecVirtual))) {
		value, index, zero := x.load(pooled), x.load(chosen), x.zero()
		eachTap(func(place Mem, tap reg.VecVirtual) {
			share, isChosen := x.vector(), x.mask()
			VPCMPEQD(tap, index, isChosen)
			x.pick(isChosen, value, zero, share)
			VADDPS(map[bool]Op{true: place, false: zero}[accumulate], share, share)
			VMOVUPS(share, place)
		})
	}
}

// pool emits a kernel.poolLoop for whole vectors of float32 channels.
func (x x86) pool(body poolBody) {
	job := fields("poolJob")
	image, pooled, chosen, taps := copyOf(job("image")), copyOf(job("pooled")), copyOf(job("chosen")), copyOf(job("taps"))
	one, count := x.constant(number(math.SmallestNonzeroFloat32), single), x.broadcast(single, job("tapCount")) // as integers
	countDown("pixel", copyOf(job("pixels")), func() {
		channel := copyOf(job("firstChannel"))
		Label("channels")
		at := func(base reg.Register) Mem { return Mem{Base: base, Index: channel, Scale: 4} }
		PREFETCHT0(at(pooled).Offset(lookAhead))
		PREFETCHT0(at(chosen).Offset(lookAhead))
		body(at(pooled), at(chosen), func(visit func(Mem, reg.VecVirtual)) {
			window, left, tap := GP64(), copyOf(job("tapCount")), x.vector()
			LEAQ(at(image), window)
			VMOVAPS(count, tap)
			countDown("tap", left, func() {
				VPSUBD(one, tap, tap)
				place := Mem{Base: window, Index: copyOf(Mem{Base: taps, Index: left, Scale: 8, Disp: -8}), Scale: 4}
				PREFETCHT0(place.Offset(2 * lookAhead))
				visit(place, tap)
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
