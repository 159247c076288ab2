package main

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
)

// A neon emits arm64 routines as text. Go's assembler lacks most float vector instructions, so those are encoded here.
type neon struct {
	*stubs
	text bytes.Buffer
}

const (
	neonBytes = 16
	// A tile's vector is two registers. Six rows of two such leave four registers for b and four for a's elements.
	neonTileRows, neonTileVector = 6, 2 * neonBytes
)

func writeARM64() error {
	n := &neon{stubs: &stubs{}}
	n.text.WriteString("#include \"textflag.h\"\n")
	n.install("func (set *instructionSet) useNEON() {")
	for _, p := range []precision{single, double} {
		for _, f := range formulas(p) {
			n.installLoop(f, p, n.begin(f.name(p), loopParameters, 48))
			n.loop(f, p)
		}
		n.tiler(p)
	}
	n.transposeStrip()
	n.columns()
	n.folds()
	n.transforms()
	n.install("}")
	return n.write("arm64", n.text.Bytes())
}

func (n *neon) begin(name, parameters string, argumentBytes int) string {
	name += "NEON"
	n.declare(name, parameters)
	fmt.Fprintf(&n.text, "\nTEXT ·%s(SB), NOSPLIT, $0-%d\n", name, argumentBytes)
	return name
}

// emit writes instructions and labels, which semicolons separate.
func (n *neon) emit(format string, args ...any) {
	for line := range strings.SplitSeq(fmt.Sprintf(format, args...), "; ") {
		if !strings.HasSuffix(line, ":") {
			n.text.WriteByte('\t')
		}
		n.text.WriteString(line + "\n")
	}
}

// An encoding is an instruction on whole registers, for 32-bit lanes.
type encoding struct {
	name string
	bits uint32
}

var (
	fmla      = encoding{"fmla", 0x4e20cc00}
	fcmgt     = encoding{"fcmgt", 0x6ea0e400}
	fcmlt0    = encoding{"fcmlt #0", 0x4ea0e800}
	encodings = map[opcode]encoding{
		add: {"fadd", 0x4e20d400}, sub: {"fsub", 0x4ea0d400}, mul: {"fmul", 0x6e20dc00}, div: {"fdiv", 0x6e20fc00}, sqrt: {"fsqrt", 0x6ea1f800},
		less: fcmgt, lessEqual: {"fcmge", 0x6e20e400}, equal: {"fcmeq", 0x4e20e400},
		toInt: {"fcvtns", 0x4e21a800}, toFloat: {"scvtf", 0x4e21d800}, addInt: {"add", 0x4ea08400}, subInt: {"sub", 0x6ea08400},
		halveInt: {"sshr #1", 0x4f3f0400}, toExponent: {"shl #23", 0x4f375400},
		fromExponent: {"sshr #23", 0x4f290400}, spreadSign: {"sshr #31", 0x4f210400},
	}
	bitwise = map[opcode]string{and: "VAND", or: "VORR", xor: "VEOR"}
	bic     = encoding{"bic", 0x4e601c00}
)

// encode takes the registers in ARM's order: the result first.
func (n *neon) encode(e encoding, p precision, registers ...int) {
	word, names := e.bits|choose[uint32](p, 0, 1<<22), make([]string, len(registers))
	for i, r := range registers {
		word, names[i] = word|uint32(r)<<[]int{0, 5, 16}[i], fmt.Sprint("v", r)
	}
	n.emit("WORD $0x%08x // %s %s", word, e.name, strings.Join(names, ", "))
}

func lanesOf(p precision) string { return choose(p, "S4", "D2") }

// loop takes whole registers, and then the rest one by one through the same formula. R1 to R3 point at the operands.
// The last registers hold the repeated operands and as many constants as fit.
func (n *neon) loop(f formula, p precision) {
	n.emit("MOVD dst+0(FP), R0; MOVD n+32(FP), R4; MOVD repeated+40(FP), R5")
	const firstResident, firstOperand = 10, 29
	for i, name := range []string{"a", "b", "c"}[:f.operands] {
		n.emit("MOVD %s+%d(FP), R%d; VLD1R (R%[3]d), [V%d.%s]", name, 8+8*i, 1+i, firstOperand+i, lanesOf(p))
	}
	resident := map[uint64]int{}
	for _, t := range f.steps() {
		if register := firstResident + len(resident); t.op == constant && resident[t.bits(p)] == 0 && register < firstOperand {
			resident[t.bits(p)] = register
			n.constant(t, p, register)
		}
	}
	for _, pass := range []struct {
		name        string
		lanes       int
		load, store string
	}{
		{"vectors", neonBytes / p.size, "VLD1.P 16(R%d), [V%d.B16]", "VST1.P [V%d.B16], 16(R0)"},
		{"rest", 1, fmt.Sprintf("VLD1R.P %d(R%%d), [V%%d.%s]", p.size, lanesOf(p)), fmt.Sprintf("%s.P F%%d, %d(R0)", choose(p, "FMOVS", "FMOVD"), p.size)},
	} {
		n.emit("%s:; CMP $%d, R4; BLT %[1]sDone", pass.name, pass.lanes)
		for i := range f.operands {
			n.emit("TBNZ $%d, R5, 2(PC)", i)
			n.emit(pass.load, 1+i, firstOperand+i)
		}
		n.emit(pass.store, n.formula(f, p, firstResident, func(t *term) int {
			return map[opcode]int{operand: firstOperand + t.index, constant: resident[t.bits(p)]}[t.op]
		}))
		n.emit("SUB $%d, R4; B %s; %[2]sDone:", pass.lanes, pass.name)
	}
	n.emit("RET")
}

func (n *neon) constant(t *term, p precision, register int) {
	n.emit("MOVD $0x%x, R9; VDUP R9, V%d.%s", t.bits(p), register, lanesOf(p))
}

// formula computes each term in the first of some registers that is free, unless it has a home. It returns the last's.
func (n *neon) formula(f formula, p precision, registers int, home func(*term) int) (result int) {
	steps, lastUse, registerOf := f.steps(), map[*term]int{}, map[*term]int{}
	for i, t := range steps {
		for _, in := range t.in {
			lastUse[in] = i
		}
	}
	busyUntil := slices.Repeat([]int{-1}, registers)
	for i, t := range steps {
		if result = home(t); result == 0 {
			result = slices.IndexFunc(busyUntil, func(step int) bool { return step < i })
			busyUntil[result] = lastUse[t] // which panics if the formula needs too many
			var in []int
			for _, from := range t.in {
				in = append(in, registerOf[from])
			}
			n.term(t, p, result, in)
		}
		registerOf[t] = result
	}
	return result
}

func (n *neon) term(t *term, p precision, out int, in []int) {
	switch t.op {
	case constant:
		n.constant(t, p, out)
	case and, or, xor:
		n.emit("%s V%d.B16, V%d.B16, V%d.B16", bitwise[t.op], in[0], in[1], out)
	case pick:
		n.emit("VMOV V%d.B16, V%d.B16; VBSL V%d.B16, V%d.B16, V%[2]d.B16", in[0], out, in[2], in[1])
	case larger, smaller: // fmax and fmin treat NaN and zeros in another way
		if t.op == larger {
			n.encode(fcmgt, p, out, in[1], in[0])
		} else {
			n.encode(fcmgt, p, out, in[0], in[1])
		}
		n.emit("VBSL V%d.B16, V%d.B16, V%d.B16", in[0], in[1], out)
	case fusedMulAdd:
		n.emit("VMOV V%d.B16, V%d.B16", in[2], out)
		n.encode(fmla, p, out, in[0], in[1])
	case less, lessEqual:
		n.encode(encodings[t.op], p, out, in[1], in[0]) // NEON compares the other way
	default:
		n.encode(encodings[t.op], p, append([]int{out}, in...)...)
	}
}
