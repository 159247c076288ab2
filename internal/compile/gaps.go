package compile

import (
	"cmp"
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/memory"
)

// gaps are the free ranges of an arena that is being planned, in order. No two touch, and the last has no end.
// Searching these, and not the values that are alive, keeps planning linear where thousands are alive at once.
type gaps []gap

type gap struct{ start, stop int }

func newGaps() gaps { return gaps{{0, math.MaxInt}} }

// take returns the offset of the first gap that holds the size.
func (g *gaps) take(size int) int {
	size = memory.Aligned(size)
	i := 0
	for i < len(*g)-1 && (*g)[i].stop-(*g)[i].start < size {
		i++
	}
	found := &(*g)[i]
	offset := found.start
	found.start += size
	if found.start == found.stop {
		*g = slices.Delete(*g, i, i+1)
	}
	return offset
}

// give undoes a take.
func (g *gaps) give(offset, size int) {
	if size == 0 {
		return
	}
	freed := gap{offset, offset + memory.Aligned(size)}
	from, _ := slices.BinarySearchFunc(*g, offset, func(other gap, offset int) int { return cmp.Compare(other.start, offset) })
	to := from
	if from > 0 && (*g)[from-1].stop == freed.start {
		from--
		freed.start = (*g)[from].start
	}
	if to < len(*g) && (*g)[to].start == freed.stop {
		freed.stop = (*g)[to].stop
		to++
	}
	*g = slices.Replace(*g, from, to, freed)
}
