package main

import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// A fold is a kernel.foldLoop.
type fold struct {
	name string
	op   opcode
}

var folds = []fold{{"sumDown", add}, {"largestDown", larger}}

const (
	foldParameters = "dst, src *byte, rows, width int"
	foldBytes      = 32 // of which a row has a whole number
	foldChains     = 8  // vectors that go down side by side, so that no step waits for the one before
)

func (x x86) folds() {
	for _, f := range folds {
		x.install("set.%s = %s", f.name, x.begin(f.name, foldParameters))
		dst, src, width := param("dst"), param("src"), param("width")
		left := copyOf(width)
		for _, count := range []int{foldChains, 1} {
			name := fmt.Sprint("columns", count)
			repeat(name, left, count*x.bytes, func() {
				x.foldColumns(f, name, count, dst, src, width)
				ADDQ(U32(count*x.bytes), src)
				ADDQ(U32(count*x.bytes), dst)
			})
		}
		finish()
	}
}

func (x x86) foldColumns(f fold, name string, count int, dst, src, width reg.Register) {
	row, rows := copyOf(src), param("rows")
	results := make([]reg.VecVirtual, count)
	for i := range results {
		results[i] = x.load(Mem{Base: row, Disp: i * x.bytes})
	}
	DECQ(rows)
	repeat(name+"Row", rows, 1, func() {
		ADDQ(width, row)
		for i, result := range results {
			next := x.load(Mem{Base: row, Disp: i * x.bytes})
			map[opcode]func(...Op){add: VADDPS, larger: VMAXPS}[f.op](result, next, result)
		}
	})
	for i, result := range results {
		VMOVUPS(result, Mem{Base: dst, Disp: i * x.bytes})
	}
}

// folds has dst in R0, src in R1, the rows in R2, the width in R3 and what is left of it in R4. R5 walks down, with R6 rows to go.
func (n *neon) folds() {
	const next, result = foldChains, foldChains + 1 // registers
	for _, f := range folds {
		n.install("set.%s = %s", f.name, n.begin(f.name, foldParameters, 32))
		n.emit("MOVD dst+0(FP), R0; MOVD src+8(FP), R1; MOVD rows+16(FP), R2; MOVD width+24(FP), R3; MOVD R3, R4")
		for _, count := range []int{foldChains, foldBytes / neonBytes} {
			n.emit("columns%d:; CMP $%d, R4; BLT columns%[1]dDone; MOVD R1, R5; MOVD R2, R6", count, count*neonBytes)
			for i := range count {
				n.emit("FMOVQ %d(R5), F%d", i*neonBytes, i)
			}
			n.emit("row%d:; SUBS $1, R6; BEQ row%[1]dDone; ADD R3, R5", count)
			for i := range count {
				n.emit("FMOVQ %d(R5), F%d", i*neonBytes, next)
				n.term(&term{op: f.op}, single, result, []int{i, next})
				n.emit("VMOV V%d.B16, V%d.B16", result, i)
			}
			n.emit("B row%d; row%[1]dDone:", count)
			for i := range count {
				n.emit("FMOVQ F%d, %d(R0)", i, i*neonBytes)
			}
			n.emit("ADD $%d, R0; ADD $%[1]d, R1; SUB $%[1]d, R4; B columns%d; columns%[2]dDone:", count*neonBytes, count)
		}
		n.emit("RET")
	}
}
