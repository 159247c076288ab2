package main

import (
	"slices"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// A transform is one of kernel.transformMatrices.
type transform struct {
	kind   string
	matrix [][]int
}

var transforms = []transform{
	{"fromPixels", [][]int{{1, 0, -1, 0}, {0, 1, 1, 0}, {0, 1, -1, 0}, {0, 1, 0, -1}}},
	{"fromFilter", [][]int{{1, 0, 0}, {1, 1, 1}, {1, -1, 1}, {0, 0, 1}}},
	{"toResults", [][]int{{1, 1, 1, 0}, {0, 1, -1, 1}}},
	{"fromResults", [][]int{{1, 0}, {1, 1}, {1, -1}, {0, 1}}},
	{"toFilter", [][]int{{1, 1, 1, 0}, {0, 1, -1, 0}, {0, 1, 1, 1}}},
}

// eachSigned visits the terms of a row in order: the first with operand, and the others with add or sub.
func eachSigned(signs []int, visit func(index int, op opcode)) {
	first := slices.Index(signs, 1)
	visit(first, operand)
	for i, sign := range signs {
		if i > first && sign != 0 {
			visit(i, map[int]opcode{1: add, -1: sub}[sign])
		}
	}
}

func (x x86) transforms() {
	for _, t := range transforms {
		x.install("set.transforms[%s] = %s", t.kind, x.begin(t.kind, "job *transformJob"))
		x.transform(t.matrix)
	}
}

// transform makes one row of M·d at a time, since all of it would not leave a register free.
func (x x86) transform(matrix [][]int) {
	job := fields("transformJob")
	src, dst := copyOf(job("src")), copyOf(job("dst"))
	srcColumns, dstColumns := newStrided(copyOf(job("srcColumn"))), newStrided(copyOf(job("dstColumn")))
	rowOf := func(columns strided, first reg.Register) strided { return columns.from(first, len(matrix[0])) }
	take := func(op opcode, term Op, sum reg.VecVirtual) reg.VecVirtual {
		next := x.vector()
		if op == operand {
			VMOVUPS(term, next)
		} else {
			map[opcode]func(...Op){add: VADDPS, sub: VSUBPS}[op](term, sum, next)
		}
		return next
	}
	countDown("square", copyOf(job("squares")), func() {
		repeat("vector", copyOf(job("run")), x.bytes, func() {
			to := copyOf(dst)
			for _, down := range matrix {
				combined, from, reached := make([]reg.VecVirtual, len(down)), copyOf(src), 0
				eachSigned(down, func(row int, op opcode) {
					for ; reached < row; reached++ {
						ADDQ(job("srcRow"), from)
					}
					for column := range combined {
						combined[column] = take(op, rowOf(srcColumns, from).row(column), combined[column])
					}
				})
				for j, across := range matrix {
					var sum reg.VecVirtual
					eachSigned(across, func(column int, op opcode) {
						if op == operand {
							sum = combined[column]
						} else {
							sum = take(op, combined[column], sum)
						}
					})
					VMOVUPS(sum, rowOf(dstColumns, to).row(j))
				}
				ADDQ(job("dstRow"), to)
			}
			ADDQ(U8(x.bytes), src)
			ADDQ(U8(x.bytes), dst)
		})
		SUBQ(job("run"), src)
		SUBQ(job("run"), dst)
		ADDQ(job("srcSquare"), src)
		ADDQ(job("dstSquare"), dst)
	})
	finish()
}

func (n *neon) transforms() {
	for _, t := range transforms {
		n.install("set.transforms[%s] = %s", t.kind, n.begin(t.kind, "job *transformJob", 8))
		n.transform(t.matrix)
	}
}

// transform has d from V0 on, a row of M·d from V16 on, and a result in V20. R1 and R2 point at the squares, R3 counts those, R4
// is the offset in a run, and R10 to R13 are the steps.
func (n *neon) transform(matrix [][]int) {
	const combined, result = 16, 20
	side := len(matrix[0])
	sum := func(into int, signs []int, register func(int) int) {
		eachSigned(signs, func(i int, op opcode) {
			if op == operand {
				n.emit("VMOV V%d.B16, V%d.B16", register(i), into)
			} else {
				n.encode(encodings[op], single, into, into, register(i))
			}
		})
	}
	n.emit("MOVD job+0(FP), R0; MOVD transformJob_src(R0), R1; MOVD transformJob_dst(R0), R2; MOVD transformJob_squares(R0), R3")
	for i, step := range []string{"srcRow", "srcColumn", "dstRow", "dstColumn"} {
		n.emit("MOVD transformJob_%s(R0), R%d", step, 10+i)
	}
	n.emit("square:; MOVD $0, R4; vector:; ADD R4, R1, R5")
	for row := range side {
		n.emit("MOVD R5, R6; ADD R10, R5")
		for column := range side {
			n.emit("VLD1.P (R6)(R11), [V%d.B16]", row*side+column)
		}
	}
	n.emit("ADD R4, R2, R5")
	for _, down := range matrix {
		for column := range side {
			sum(combined+column, down, func(row int) int { return row*side + column })
		}
		n.emit("MOVD R5, R6; ADD R12, R5")
		for _, across := range matrix {
			sum(result, across, func(column int) int { return combined + column })
			n.emit("VST1.P [V%d.B16], (R6)(R13)", result)
		}
	}
	n.emit("ADD $%d, R4; MOVD transformJob_run(R0), R7; CMP R7, R4; BLT vector", neonBytes)
	n.emit("MOVD transformJob_srcSquare(R0), R7; ADD R7, R1; MOVD transformJob_dstSquare(R0), R7; ADD R7, R2; SUBS $1, R3; BNE square; RET")
}
