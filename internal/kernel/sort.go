package kernel

import (
	"context"
	"math"
	"unsafe"

	"github.com/lockstep/lockstep/tensor"
)

var admitters = [dtypeCount]func(kept []entry, data []byte, stride, start, stop int, flip, limit uint64) ([]entry, int){
	tensor.Int8: admit[int8], tensor.Int16: admit[int16], tensor.Int32: admit[int32], tensor.Int64: admit[int64],
	tensor.Uint8: admit[uint8], tensor.Uint16: admit[uint16], tensor.Uint32: admit[uint32], tensor.Uint64: admit[uint64],
	tensor.Float32: admit[float32], tensor.Float64: admit[float64],
}

// ArgSort gives the positions along an axis of the elements of x in sorted order, or of as many of the first as out has
// room for. Equal elements keep their order, and NaN is larger than any number. It takes linear time.
func ArgSort(ctx context.Context, out, x *tensor.Tensor, axis int, descending bool) error {
	if out.Len() == 0 {
		return nil
	}
	return argSort(ctx, out, x, axis, descending)
}

// An entry stands for an element. Keys compare as the elements do.
type entry struct {
	key      uint64
	position int
}

func sortKey[T number](value T) uint64 {
	switch {
	case T(1)/2 == 0 && T(0)-T(1) > 0: // unsigned
		return uint64(value)
	case T(1)/2 == 0:
		return uint64(value) + 1<<63
	case isNaN(value):
		return 0xfff8 << 48
	}
	// Both zeros get one key, and a float32 keeps its low bytes at 0, which spares their passes.
	bits := math.Float64bits(float64(value))
	negative := uint64(int64(bits) >> 63)
	return (bits&math.MaxInt64 ^ negative) - negative + 1<<63
}

// argSort keeps twice as many candidates as are wanted. When those are full, it sorts them and drops the rest, and from
// then on takes only elements that come before the last that it has kept.
func argSort(ctx context.Context, out, x *tensor.Tensor, axis int, descending bool) error {
	const sortCost = 8 * elementCost
	outer, length, inner := split(x.Shape(), axis)
	count := out.Shape()[axis]
	capacity := min(2*count+8, length)
	admit, results := admitters[x.DType()], elements[int64](out)
	var flip uint64
	if descending {
		flip = math.MaxUint64
	}
	return inParts(ctx, x.DType(), outer*inner, x.Len()*sortCost, func(w *workspace, _, start, stop int) {
		bytes := capacity * int(unsafe.Sizeof(entry{}))
		room, spare := cast[entry](w.area(forLeft, bytes)), cast[entry](w.area(forRight, bytes))
		for lane := start; lane < stop; lane++ {
			values := x.Bytes()[(lane/inner*length*inner+lane%inner)*w.size:]
			kept, limit := room[:0], uint64(math.MaxUint64)
			for position := 0; position < length; {
				if ctx.Err() != nil {
					return
				}
				kept, position = admit(kept, values, inner, position, min(position+maxRun, length), flip, limit)
				if len(kept) < capacity && position < length {
					continue
				}
				sortEntries(ctx, kept, spare)
				kept = kept[:count]
				if kept[count-1].key == 0 { // nothing can come before it
					break
				}
				limit = kept[count-1].key - 1
			}
			positions := results[lane/inner*count*inner+lane%inner:]
			for i, e := range kept[:count] {
				positions[i*inner] = int64(e.position)
			}
		}
	})
}

// admit adds the elements from start on whose keys are within a limit, until kept is full. It returns where to go on.
func admit[T number](kept []entry, data []byte, stride, start, stop int, flip, limit uint64) ([]entry, int) {
	values := cast[T](data)
	for position := start; position < stop; position++ {
		if key := sortKey(values[position*stride]) ^ flip; key <= limit {
			kept = append(kept, entry{key, position})
			if len(kept) == cap(kept) {
				return kept, position + 1
			}
		}
	}
	return kept, stop
}

// sortEntries is a stable sort. It takes a pass for each byte in which the keys differ, from the lowest on.
func sortEntries(ctx context.Context, entries, spare []entry) {
	const fewest = 48 // that are worth a table of counts
	if len(entries) < fewest {
		insertionSort(entries)
		return
	}
	var differing uint64
	for _, e := range entries {
		differing |= e.key ^ entries[0].key
	}
	from, to := entries, spare[:len(entries)]
	for shift := 0; shift < 64 && ctx.Err() == nil; shift += 8 {
		if byte(differing>>shift) != 0 {
			sortByByte(to, from, shift)
			from, to = to, from
		}
	}
	copy(entries, from)
}

func insertionSort(entries []entry) {
	for i, e := range entries {
		for ; i > 0 && e.key < entries[i-1].key; i-- {
			entries[i] = entries[i-1]
		}
		entries[i] = e
	}
}

func sortByByte(dst, src []entry, shift int) {
	var next [256]int
	for _, e := range src {
		next[byte(e.key>>shift)]++
	}
	start := 0
	for digit, count := range next {
		next[digit] = start
		start += count
	}
	for _, e := range src {
		digit := byte(e.key >> shift)
		dst[next[digit]] = e
		next[digit]++
	}
}
