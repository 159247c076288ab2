package main

import (
	"fmt"
	"strings"
)

func (n *neon) tiler(p precision) {
	var loops [2][]string
	for i := range loops {
		for rows := 1; rows <= neonTileRows; rows++ {
			loops[i] = append(loops[i], n.begin(fmt.Sprintf("tile%dx%d%s", rows, i+1, p.name), "job *tileJob", 8))
			n.tiles(p, rows, 2*(i+1), false)
		}
	}
	n.install("set.tilers[tensor.%s] = tiler{vector: %d,\nnarrow: []tileLoop{%s},\nwide: []tileLoop{%s},\n}",
		p.name, neonTileVector, strings.Join(loops[0], ", "), strings.Join(loops[1], ", "))
	for i := range 2 {
		var lanewise []string
		for rows := 1; rows <= neonTileRows; rows++ {
			lanewise = append(lanewise, n.begin(fmt.Sprintf("lanewise%dx%d%s", rows, i+1, p.name), "job *tileJob", 8))
			n.tiles(p, rows, 2*(i+1), true)
		}
		n.install("set.tilers[tensor.%s].lanewise[%d] = []tileLoop{%s}", p.name, i, strings.Join(lanewise, ", "))
	}
}

// tiles emits a kernel.tileLoop whose rows are width registers wide. The sums start at V0, b is at V24 and a's elements
// at V28. R0 is the job, R1 the tile's number, R2 and R3 the steps, R4 points at b or c, and R10 on at a's rows.
func (n *neon) tiles(p precision, rows, width int, lanewise bool) {
	const right, elements = 24, 28
	list := func(first int) string {
		names := make([]string, width)
		for i := range names {
			names[i] = fmt.Sprintf("V%d.B16", first+i)
		}
		return "[" + strings.Join(names, ", ") + "]"
	}
	start := func(operand string, register int) {
		n.emit("MOVD tileJob_%s(R0), R%d; MOVD tileJob_%[1]sTile(R0), R7; MADD R1, R%[2]d, R7, R%[2]d", operand, register)
	}
	eachRowOfC := func(format string) {
		start("c", 4)
		n.emit("MOVD tileJob_cRow(R0), R7")
		for row := range rows {
			n.emit(format, list(row*width))
		}
	}
	n.emit("MOVD job+0(FP), R0; MOVD $0, R1; MOVD tileJob_aStep(R0), R2; MOVD tileJob_bStep(R0), R3; tile:")
	for sum := range rows * width {
		n.emit("VEOR V%d.B16, V%[1]d.B16, V%[1]d.B16", sum)
	}
	n.emit("MOVBU tileJob_accumulate(R0), R7; CBZ R7, started")
	eachRowOfC("VLD1.P (R4)(R7), %s")
	n.emit("started:")
	start("b", 4)
	start("a", 10)
	n.emit("MOVD tileJob_aRow(R0), R7")
	for row := 1; row < rows; row++ {
		n.emit("ADD R7, R%d, R%d", 9+row, 10+row)
	}

	n.emit("MOVD tileJob_aSkip(R0), R7; MOVD tileJob_segments(R0), R5; segment:; MOVD tileJob_depth(R0), R6; step:")
	n.emit("VLD1.P (R4)(R3), %s", list(right))
	for row := range rows {
		if lanewise {
			n.emit("VLD1.P (R%d)(R2), %s", 10+row, list(elements))
			for i := range width {
				n.encode(fmla, p, row*width+i, right+i, elements+i)
			}
			continue
		}
		n.emit("VLD1R.P (R%d)(R2), [V%d.%s]", 10+row, elements+row%4, lanesOf(p))
		for i := range width {
			n.encode(fmla, p, row*width+i, right+i, elements+row%4)
		}
	}
	n.emit("SUBS $1, R6; BNE step")
	for row := range rows {
		n.emit("ADD R7, R%d", 10+row)
	}
	n.emit("SUBS $1, R5; BNE segment")

	combineWithC := func(flag string, op opcode) {
		n.emit("MOVBU tileJob_%s(R0), R7; CBZ R7, %[1]sDone", flag)
		start("c", 4)
		n.emit("MOVD tileJob_cRow(R0), R7")
		for row := range rows {
			n.emit("VLD1.P (R4)(R7), %s", list(right))
			for i := range width {
				n.encode(encodings[op], p, row*width+i, row*width+i, right+i)
			}
		}
		n.emit("%sDone:", flag)
	}
	combineWithC("add", add)
	n.emit("MOVD tileJob_bias(R0), R7; CBZ R7, biased")
	start("bias", 4)
	n.emit("VLD1 (R4), %s", list(right))
	for sum := range rows * width {
		n.encode(encodings[add], p, sum, sum, right+sum%width)
	}
	n.emit("biased:")
	combineWithC("multiply", mul)
	n.emit("MOVBU tileJob_relu(R0), R7; CBZ R7, store")
	for sum := range rows * width {
		n.encode(fcmlt0, p, elements+sum%4, sum)
		n.encode(bic, single, sum, sum, elements+sum%4)
	}
	n.emit("store:")
	eachRowOfC("VST1.P %s, (R4)(R7)")
	n.emit("ADD $1, R1; MOVD tileJob_tiles(R0), R7; CMP R7, R1; BLT tile; RET")
}

// transposeStrip emits a routine that turns four rows of 4-byte elements into columns, four at a time.
func (n *neon) transposeStrip() {
	n.install("set.transposers = append(set.transposers, transposer{4, %s})",
		n.begin("transposeStrip", "dst, src *byte, dstStride, srcStride, columns int", 40))
	n.emit("MOVD dst+0(FP), R0; MOVD src+8(FP), R1; MOVD dstStride+16(FP), R2; MOVD srcStride+24(FP), R3; MOVD columns+32(FP), R4")
	n.emit("block:; CMP $4, R4; BLT done; MOVD R1, R5")
	for row := range 4 {
		n.emit("VLD1.P (R5)(R3), [V%d.B16]", row)
	}
	for _, round := range [][2]int{{0, 4}, {4, 0}} { // two perfect shuffles make a transpose
		for i := range 4 {
			n.emit("VZIP%d V%d.S4, V%d.S4, V%d.S4", 1+i%2, round[0]+i/2+2, round[0]+i/2, round[1]+i)
		}
	}
	for column := range 4 {
		n.emit("VST1.P [V%d.B16], (R0)(R2)", column)
	}
	n.emit("ADD $16, R1; SUB $4, R4; B block; done:; RET")
}
