package main

import (
	"fmt"
	"strings"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const (
	dotRows  = 4   // as many as leave registers for turning b
	dotAhead = 256 // bytes of each column that are prefetched
)

// dots emits the tiles for a b that is stored column by column. They wait for memory, so they keep AVX2's vectors even
// with AVX-512. There they also prefetch the next eight columns, since dotAhead is too short for a Xeon's memory latency.
func (x x86) dots() {
	farAhead := x.wide()
	x.bytes = 32
	var names []string
	for rows := 1; rows <= dotRows; rows++ {
		names = append(names, x.begin(fmt.Sprintf("dots%d", rows), "job *tileJob"))
		x.tiles(single, rows, 2, func(t tile) { x.dotSteps(t, farAhead) })
	}
	x.install("set.tilers[tensor.Float32].dots = []tileLoop{%s}", strings.Join(names, ", "))
}

// dotSteps turns b in registers, so that each element is still one chain in order of depth. It reads eight columns to their
// end before the other eight, since sixteen that lie a power of two apart would push each other out of the cache.
func (x x86) dotSteps(t tile, farAhead bool) {
	const line, columns = 64, 8
	addressed := columns
	if farAhead {
		addressed *= 2
	}
	aStride, bStride := newStrided(copyOf(t.job("aRow"))), newStrided(copyOf(t.job("bStep")))
	for half := range 2 {
		first := t.start("b")
		if half == 1 {
			LEAQ(Mem{Base: first, Index: bStride.times[1], Scale: columns}, first)
		}
		a, b := aStride.from(t.start("a"), t.rows), bStride.from(first, addressed)
		repeat(fmt.Sprint("line", half), copyOf(t.job("depth")), line/t.size, func() {
			for i := range columns {
				PREFETCHT0(b.row(i).Offset(dotAhead))
				if farAhead {
					PREFETCHT1(b.row(columns + i))
				}
			}
			for offset := 0; offset < line; offset += 16 {
				x.turn(func(i int) Mem { return b.row(i).Offset(offset) }, func(level int, turned reg.VecVirtual) {
					for row := range t.rows {
						VFMADD231PS(turned, x.broadcast(single, a.row(row).Offset(offset+level*t.size)), t.sums[2*row+half])
					}
				})
			}
			a.advance(U8(line))
			b.advance(U8(line))
		})
	}
}
