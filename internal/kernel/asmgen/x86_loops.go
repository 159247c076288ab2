package main

import (
	"fmt"
	"slices"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

func (x x86) loops(p precision) {
	for _, f := range formulas(p) {
		x.installLoop(f, p, x.begin(f.name(p), loopParameters))
		x.loop(f, p)
	}
}

// ways returns how many vectors go through a formula side by side. The steps of one wait for each other, and a processor
// does not look far enough ahead to fill the time with the next one's.
func (x x86) ways(f formula) int {
	const maskRegisters, longFormula = 7, 16
	steps, lastUse := f.steps(), map[*term]int{}
	registers, ways := 14, 4 // avo does not always find a use for the last few registers
	if x.wide() {
		registers = 28
	}
	if x.wide() && len(steps) < longFormula { // which waits for memory instead
		ways = 2
	}
	for i, t := range steps {
		for _, in := range t.in {
			lastUse[in] = i
		}
	}
	for i := range steps {
		varying, constants, masks := 0, 0, 0
		for _, t := range steps[:i+1] {
			switch {
			case t.op == constant && lastUse[t] >= i:
				constants++
			case t.op == constant || lastUse[t] <= i && t != steps[i]:
			case x.wide() && (t.op == less || t.op == lessEqual || t.op == equal):
				masks++
			default:
				varying++
			}
		}
		ways = min(ways, (registers-constants)/max(varying, 1), maskRegisters/max(masks, 1))
	}
	return ways
}

// compute emits a formula for so many vectors, step by step.
func (x x86) compute(f formula, p precision, count int, load func(operand, vector int) reg.VecVirtual) (results []reg.VecVirtual) {
	values := make([]map[*term]reg.Register, count)
	for vector := range values {
		values[vector] = map[*term]reg.Register{}
	}
	steps := f.steps()
	for _, t := range steps {
		for vector, own := range values {
			switch {
			case t.op == operand:
				own[t] = load(t.index, vector)
			case t.op == constant && vector > 0:
				own[t] = values[0][t]
			default:
				own[t] = x.emit(t, p, own)
			}
		}
	}
	for _, own := range values {
		results = append(results, own[steps[len(steps)-1]].(reg.VecVirtual))
	}
	return results
}

// loop sends the last few elements through the same formula, so a result never depends on its position.
func (x x86) loop(f formula, p precision) {
	dst, n, repeated := param("dst"), param("n"), param("repeated")
	var sources, steps []reg.Register
	for i, name := range []string{"a", "b", "c"}[:f.operands] {
		source, step := param(name), copyOf(U32(2*p.size))
		TESTQ(U32(1<<i), repeated)
		JZ(LabelRef(name + "Ready"))
		Comment("A repeated element is read from a vector of copies, with no step.")
		copies := AllocLocal(x.bytes)
		VMOVUPS(x.broadcast(p, Mem{Base: source}), copies)
		LEAQ(copies, source)
		XORQ(step, step)
		Label(name + "Ready")
		sources, steps = append(sources, source), append(steps, step)
	}
	compute := func(load func(i int) reg.VecVirtual) reg.VecVirtual {
		return x.compute(f, p, 1, func(i, _ int) reg.VecVirtual { return load(i) })[0]
	}
	lanes := x.bytes / p.size
	vectors := func(name string, count int) {
		startsLine := func(vector int) bool { return vector*x.bytes%64 == 0 }
		repeat(name, n, count*lanes, func() {
			results := x.compute(f, p, count, func(i, vector int) reg.VecVirtual {
				defer LEAQ(Mem{Base: sources[i], Index: steps[i], Scale: uint8(lanes / 2)}, sources[i])
				if startsLine(vector) {
					PREFETCHT0(Mem{Base: sources[i], Disp: lookAhead})
				}
				return x.load(Mem{Base: sources[i]})
			})
			for vector, result := range results {
				place := Mem{Base: dst, Disp: vector * x.bytes}
				VMOVUPS(result, place)
				if startsLine(vector) {
					prefetchToWrite(place.Offset(lookAhead))
				}
			}
			ADDQ(U32(count*x.bytes), dst)
		})
	}
	if ways := x.ways(f); ways > 1 {
		vectors("several", ways)
	}
	vectors("vectors", 1)
	if x.wide() {
		TESTQ(n, n)
		JZ(LabelRef("done"))
		rest, ones := K(), copyOf(I32(-1))
		BZHIQ(n, ones, ones)
		KMOVW(ones.(reg.GPVirtual).As32(), rest)
		VMOVUPS(compute(func(i int) reg.VecVirtual {
			v := x.zero()
			VMOVUPS(Mem{Base: sources[i]}, rest, v)
			return v
		}), rest, Mem{Base: dst})
		Label("done")
	} else {
		for _, step := range steps {
			SHRQ(U8(1), step)
		}
		repeat("rest", n, 1, func() {
			choose(p, VMOVSS, VMOVSD)(compute(func(i int) reg.VecVirtual {
				defer ADDQ(steps[i], sources[i])
				return x.broadcast(p, Mem{Base: sources[i]})
			}).AsX(), Mem{Base: dst})
			ADDQ(U8(p.size), dst)
		})
	}
	finish()
}

// Predicates of VCMPPS.
var predicates = map[opcode]U8{equal: 0, less: 17, lessEqual: 18}

var constants = map[string]Mem{}

func (x x86) constant(t *term, p precision) reg.VecVirtual {
	if t.bits(p) == 0 {
		return x.zero()
	}
	return x.broadcast(p, constantOf(t.bits(p)))
}

func constantOf(bits uint64) Mem {
	name := fmt.Sprintf("const%x", bits)
	if _, declared := constants[name]; !declared {
		constants[name] = ConstData(name, U64(bits))
	}
	return constants[name]
}

// emit computes a term from the registers of those that it takes. Go's syntax lists operands last to first.
func (x x86) emit(t *term, p precision, values map[*term]reg.Register) reg.Register {
	var in []Op
	for _, from := range t.in {
		in = append([]Op{values[from]}, in...)
	}
	var out reg.Register = x.vector()
	switch t.op {
	case constant:
		return x.constant(t, p)
	case less, lessEqual, equal:
		out = x.mask()
		choose(p, VCMPPS, VCMPPD)(predicates[t.op], in[0], in[1], out)
	case pick:
		if ifSet := t.in[1]; !x.wide() && ifSet.op == constant && ifSet.bits(p) == 0 {
			VANDNPS(in[0], in[2], out) // which more units can do than a blend
			break
		}
		if x.wide() { // avo takes a masked result for an operand, and would keep a new register live all through the loop
			out = x.spent(t.in[1:], values)
		}
		x.pick(in[2], in[1], in[0], out)
	case fusedMulAdd:
		switch {
		case t.in[0].disposable():
			out = values[t.in[0]]
		case t.in[2].disposable():
			choose(p, VFMADD231PS, VFMADD231PD)(in[2], in[1], in[0])
			return values[t.in[2]]
		default:
			VMOVAPS(in[2], out)
		}
		choose(p, VFMADD213PS, VFMADD213PD)(in[0], in[1], out)
	case larger:
		choose(p, VMAXPS, VMAXPD)(in[1], in[0], out) // a NaN or a tie gives the operand that is listed first
	case smaller:
		choose(p, VMINPS, VMINPD)(in[1], in[0], out)
	case halveInt:
		VPSRAD(U8(1), in[0], out)
	case toExponent:
		VPSLLD(U8(23), in[0], out)
	case fromExponent:
		VPSRAD(U8(23), in[0], out)
	case spreadSign:
		VPSRAD(U8(31), in[0], out)
	default:
		map[opcode]func(...Op){
			add: choose(p, VADDPS, VADDPD), sub: choose(p, VSUBPS, VSUBPD), mul: choose(p, VMULPS, VMULPD), div: choose(p, VDIVPS, VDIVPD),
			sqrt: choose(p, VSQRTPS, VSQRTPD), and: VANDPS, or: VORPS, xor: VXORPS,
			toInt: VCVTPS2DQ, toFloat: VCVTDQ2PS, addInt: choose(p, VPADDD, VPADDQ), subInt: VPSUBD,
		}[t.op](append(in, out)...)
	}
	return out
}

// spent returns the register of a term that nothing else takes, or else a new one that has been written.
func (x x86) spent(terms []*term, values map[*term]reg.Register) reg.Register {
	if i := slices.IndexFunc(terms, (*term).disposable); i >= 0 {
		return values[terms[i]]
	}
	return x.zero()
}
