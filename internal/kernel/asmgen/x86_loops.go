package main

import (
	"fmt"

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

// shortFormula is the most steps beside which a prefetch for each vector would take a noticeable time.
const shortFormula = 12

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
		var result reg.Register
		values := map[*term]reg.Register{}
		for _, t := range f.steps() {
			if t.op == operand {
				result = load(t.index)
			} else {
				result = x.emit(t, p, values)
			}
			values[t] = result
		}
		return result.(reg.VecVirtual)
	}
	lanes := x.bytes / p.size
	vectors := func(name string, count int) {
		repeat(name, n, count*lanes, func() {
			for vector := range count {
				startsLine := vector*x.bytes%64 == 0
				result := Mem{Base: dst, Disp: vector * x.bytes}
				VMOVUPS(compute(func(i int) reg.VecVirtual {
					defer LEAQ(Mem{Base: sources[i], Index: steps[i], Scale: uint8(lanes / 2)}, sources[i])
					if startsLine {
						PREFETCHT0(Mem{Base: sources[i], Disp: lookAhead})
					}
					return x.load(Mem{Base: sources[i]})
				}), result)
				if startsLine {
					prefetchToWrite(result.Offset(lookAhead))
				}
			}
			ADDQ(U8(count*x.bytes), dst)
		})
	}
	if !x.wide() && len(f.steps()) <= shortFormula {
		vectors("lines", 64/x.bytes)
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
		x.pick(in[2], in[1], in[0], out)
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
