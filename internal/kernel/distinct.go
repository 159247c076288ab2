package kernel

import (
	"context"
	"math/bits"

	"github.com/lockstep/lockstep/tensor"
)

// Distinct finds the repeats in a vector of int64. It sets places to where each element first occurs, and firsts to the
// elements with -1 in place of each repeat.
func Distinct(ctx context.Context, places, firsts, x *tensor.Tensor) error {
	const golden = 0x9e3779b97f4a7c15 // 2⁶⁴ over the golden ratio
	w := takeWorkspace(tensor.Int64)
	defer w.release()
	ids, placeOf, firstOf := elements[int64](x), elements[int64](places), elements[int64](firsts)
	// An open hash table, at most half full. Each entry is a place plus one, or 0.
	width := bits.Len(uint(2 * len(ids)))
	table := cast[int64](w.area(forLeft, 8<<width))
	clear(table)
	for i, id := range ids {
		if i%maxRun == 0 && ctx.Err() != nil {
			break
		}
		entry := int(uint64(id) * golden >> (64 - width))
		for table[entry] != 0 && ids[table[entry]-1] != id {
			entry = (entry + 1) & (len(table) - 1)
		}
		firstOf[i] = -1
		if table[entry] == 0 {
			table[entry], firstOf[i] = int64(i)+1, id
		}
		placeOf[i] = table[entry] - 1
	}
	return ctx.Err()
}
