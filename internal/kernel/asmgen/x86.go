package main

import (
	"bytes"
	"errors"
	"os"
	"regexp"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// An x86 emits the routines of one instruction set.
type x86 struct {
	*stubs
	name     string
	bytes    int // of a vector
	tileRows int // as many as leave registers for two vectors of b and two of a's elements
}

func writeAMD64() error {
	s := &stubs{}
	avx2, avx512 := x86{s, "AVX2", 32, 6}, x86{s, "AVX512", 64, 14}

	s.install("func (set *instructionSet) useAVX2() {")
	for _, p := range []precision{single, double} {
		avx2.loops(p)
		avx2.tiler(p)
		avx2.flaws(p)
	}
	avx2.widenBytes()
	avx2.widenBFloat16()
	avx2.stream()
	avx2.prefetch()
	avx2.transposeStrip()
	avx2.pools()
	avx2.columns()
	avx2.folds()
	avx2.transforms()
	avx2.cells()
	s.install("}\n\nfunc (set *instructionSet) useAVX512() {")
	avx512.loops(single)
	avx512.tiler(single)
	avx512.transposeStrip()
	avx512.pools()
	avx512.columns()
	avx512.transforms()
	avx512.cells()
	s.install("}")

	assembly, err := assemble()
	if err != nil {
		return err
	}
	return s.write("amd64", assembly)
}

// assemble has avo allocate registers and print, which it does only to the file that its flag names.
func assemble() ([]byte, error) {
	const path = "../simd_amd64.s"
	os.Args = []string{"asmgen", "-out", path}
	Generate()
	assembly, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	if regexp.MustCompile(`\b[XY](1[6-9]|[23]\d)\b`).Match(assembly) {
		return nil, errors.New("an AVX2 routine needs more than its 16 registers")
	}
	_, assembly, _ = bytes.Cut(assembly, []byte("\n\n"))
	return encodePrefetches(assembly), nil
}

// begin starts a routine, and returns its full name. avo need not know what a job points to.
func (x x86) begin(name, parameters string) string {
	name += x.name
	x.declare(name, parameters)
	TEXT(name, NOSPLIT, "func("+regexp.MustCompile(`\*\w+Job`).ReplaceAllString(parameters, "*byte")+")")
	return name
}

func (x x86) wide() bool { return x.bytes == 64 }

func (x x86) vector() reg.VecVirtual {
	if x.wide() {
		return ZMM()
	}
	return YMM()
}

// mask returns a register for the result of a comparison.
func (x x86) mask() reg.Register {
	if x.wide() {
		return K()
	}
	return YMM()
}

func (x x86) pick(mask, ifSet, otherwise, out Op) {
	if x.wide() {
		VBLENDMPS(ifSet, otherwise, mask, out)
	} else {
		VBLENDVPS(mask, ifSet, otherwise, out)
	}
}

func (x x86) zero() reg.VecVirtual {
	v := x.vector()
	VXORPS(v, v, v)
	return v
}

func (x x86) load(from Mem) reg.VecVirtual {
	v := x.vector()
	VMOVUPS(from, v)
	return v
}

func (x x86) broadcast(p precision, from Mem) reg.VecVirtual {
	v := x.vector()
	choose(p, VBROADCASTSS, VBROADCASTSD)(from, v)
	return v
}

func (x x86) relu(p precision, vectors []reg.VecVirtual) {
	zero := x.zero()
	for _, v := range vectors {
		choose(p, VMAXPS, VMAXPD)(v, zero, v) // a NaN or a tie gives the operand that is listed first
	}
}

func param(name string) reg.Register { return Load(Param(name), GP64()) }

// A jobFields gives the address of a field of a routine's job.
type jobFields func(field string) Mem

// when emits a body that runs unless the field is zero.
func (job jobFields) when(field string, compare func(a, b Op), body func()) {
	compare(job(field), U8(0))
	JE(LabelRef(field + "Done"))
	body()
	Label(field + "Done")
}

// fields addresses the fields of the struct that the parameter "job" points to, by the offsets in go_asm.h.
func fields(structName string) jobFields {
	job := param("job")
	return func(field string) Mem { return Mem{Symbol: Symbol{Name: structName + "_" + field}, Base: job} }
}

func copyOf(from Op) reg.Register {
	c := GP64()
	MOVQ(from, c)
	return c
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

// countDown is repeat for a step of 1 and a count that is not 0.
func countDown(name string, count reg.Register, body func()) {
	Label(name)
	body()
	DECQ(count)
	JNZ(LabelRef(name))
}

func finish() {
	VZEROUPPER()
	RET()
}
