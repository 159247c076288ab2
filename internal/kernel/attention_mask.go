package kernel

import (
	"math"
	"math/bits"

	"github.com/lockstep/lockstep/tensor"
)

// masking is what a queryBlock knows of the mask and the dropout.
type masking[T float] struct {
	allowed     []bool // the mask is one of these two
	terms       []T
	maskStrides []int
	seedStrides []int

	maskRows [blockQueries]int // where each query's row of the mask begins
	seeds    [blockQueries]uint64
}

func newMasking[T float](a *Attention, z attentionSizes) masking[T] {
	m := masking[T]{
		maskStrides: broadcastStrides(a.Mask.Shape(), tensor.Shape{z.examples, z.heads, z.queries, z.keys}),
		seedStrides: broadcastStrides(a.Seeds.Shape(), tensor.Shape{z.examples, z.queries, z.heads}),
	}
	if a.Mask.DType() == tensor.Bool {
		m.allowed = elements[bool](a.Mask)
	} else {
		m.terms = elements[T](a.Mask)
	}
	return m
}

// locate finds the mask and the seed of the block's ith query.
func (b *queryBlock[T]) locate(i, position, head int) {
	b.maskRows[i] = b.example*b.maskStrides[0] + head*b.maskStrides[1] + position*b.maskStrides[2]
	if b.Dropout > 0 {
		b.seeds[i] = elements[uint64](b.Seeds)[b.example*b.seedStrides[0]+position*b.seedStrides[1]+head*b.seedStrides[2]]
	}
}

// distinctRows returns where the queries' rows of the mask begin, or just one place if they share a row.
func (b *queryBlock[T]) distinctRows() []int {
	for _, row := range b.maskRows[:b.count] {
		if row != b.maskRows[0] {
			return b.maskRows[:b.count]
		}
	}
	return b.maskRows[:1]
}

// term returns what the mask adds to a score, which is -∞ for one that it hides.
func (m *masking[T]) term(row, key int) T {
	index := row + key*m.maskStrides[3]
	switch {
	case m.allowed == nil:
		return m.terms[index]
	case m.allowed[index]:
		return 0
	}
	return T(math.Inf(-1))
}

// visibleKeys returns the shortest run of keys outside which all are hidden from the whole block.
func (b *queryBlock[T]) visibleKeys() interval {
	end, hidden := b.keys, T(math.Inf(-1))
	if b.Causal {
		end = min(end, (b.first+b.count-1)/b.group()+1)
	}
	start, stop := end, 0
	for _, row := range b.distinctRows() {
		for key := range start {
			if b.term(row, key) != hidden {
				start = key
				break
			}
		}
		for key := end; key > max(start, stop); key-- {
			if b.term(row, key-1) != hidden {
				stop = key
				break
			}
		}
	}
	return interval{start, max(stop-start, 0)}
}

// applyMask replaces a hidden score, since adding -∞ would not hide one that has overflowed.
func (b *queryBlock[T]) applyMask(scores []T, keys interval) {
	hidden := T(math.Inf(-1))
	switch rows := b.distinctRows(); {
	case len(b.allowed) == 1: // which is true, or no key would be visible
	case len(rows) == 1:
		for i := range keys.count {
			own := scores[i*b.width:][:b.width]
			if term := b.term(rows[0], keys.first+i); term == hidden {
				Fill(own, []T{hidden})
			} else if term != 0 {
				b.applyScalar(Add, own, own, term)
			}
		}
	default:
		for column, row := range rows {
			for i := range keys.count {
				if term := b.term(row, keys.first+i); term == hidden {
					scores[i*b.width+column] = hidden
				} else {
					scores[i*b.width+column] += term
				}
			}
		}
	}
	if !b.Causal {
		return
	}
	group := b.group()
	for key := max(keys.first, b.first/group+1); key < keys.first+keys.count; key++ {
		earlier := scores[(key-keys.first)*b.width:][:min(key*group-b.first, b.count)]
		for i := range earlier {
			earlier[i] = hidden
		}
	}
}

// survivors sets a block to the dropout's factors: 0 for a weight that is dropped.
func (b *queryBlock[T]) survivors(block []T, keys interval) []T {
	threshold, factors := DropoutThreshold(b.Dropout), [2]T{0, T(DropoutFactor(b.Dropout))}
	for i := range keys.count {
		row := block[i*b.width:][:b.width]
		for column, seed := range b.seeds[:b.count] {
			_, survives := bits.Sub64(threshold, squares(seed+uint64(keys.first+i))+1, 0) // without a branch to mispredict
			row[column] = factors[survives]
		}
		clear(row[b.count:])
	}
	return block[:keys.count*b.width]
}

// DropoutThreshold returns the number of 32-bit draws that drop a weight, which are the lowest.
func DropoutThreshold(probability float64) uint64 { return uint64(probability * (1 << 32)) }

// DropoutFactor returns that of the weights that are not dropped.
func DropoutFactor(probability float64) float64 {
	if probability == 1 {
		return 0
	}
	return 1 / (1 - probability)
}

// SquaresKey is odd, and has no hexadecimal digit twice in either half, as that generator asks.
const SquaresKey = 0x9e37b4c1_d85a26f3

// squares returns 32 random bits for a counter, by Widynski's Squares generator (2020). Unlike Philox it needs only sums
// and products, so a decomposition can draw the same bits on any device.
func squares(counter uint64) uint64 {
	y := counter * SquaresKey
	z := y + SquaresKey
	x := bits.RotateLeft64(y*y+y, 32)
	x = bits.RotateLeft64(x*x+z, 32)
	x = bits.RotateLeft64(x*x+y, 32)
	return (x*x + z) >> 32
}
