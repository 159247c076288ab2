package main

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// prefetch emits a routine that has some lines brought into the second-level cache.
func (x x86) prefetch() {
	x.install("set.prefetch = %s", x.begin("prefetch", "data *byte, lines int"))
	data := param("data")
	countDown("line", param("lines"), func() {
		PREFETCHT1(Mem{Base: data})
		ADDQ(U8(64), data)
	})
	RET()
}

// prefetchToWrite also takes the line from the other cores that have read it, which a store would have to wait for. Go's
// assembler lacks PREFETCHW, so PREFETCHT2 stands in until the registers are known.
func prefetchToWrite(at Mem) { PREFETCHT2(at) }

var (
	standIn   = regexp.MustCompile(`PREFETCHT2 +(\d*)\((\w+)\)`)
	registers = []string{"AX", "CX", "DX", "BX", "SP", "BP", "SI", "DI", "R8", "R9", "R10", "R11", "R12", "R13", "R14", "R15"}
)

// encodePrefetches spells each stand-in as the bytes of a PREFETCHW: a prefix, 0F 0D /1, a base and a 32-bit displacement.
func encodePrefetches(assembly []byte) []byte {
	return standIn.ReplaceAllFunc(assembly, func(instruction []byte) []byte {
		parts := standIn.FindSubmatch(instruction)
		displacement, _ := strconv.Atoi(string(parts[1])) // none is 0
		base := slices.Index(registers, string(parts[2]))
		return fmt.Appendf(nil, "LONG $0x8c0d0f%02x; BYTE $0x%02x; LONG $%d // PREFETCHW %d(%s)",
			0x40|base>>3, 0x20|base&7, displacement, displacement, parts[2])
	})
}
