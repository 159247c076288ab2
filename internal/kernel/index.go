package kernel

import (
	"runtime"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// Gather picks the slices of x along an axis that indices name.
func Gather(out, x, indices *tensor.Tensor, axis int) error {
	return eachPick(x, out, indices, axis, func(inWhole, picked []byte) { copy(picked, inWhole) })
}

// ScatterAdd sets out to x with each slice of updates added at its index, in the order of the indices.
func ScatterAdd(out, x, indices, updates *tensor.Tensor, axis int) error {
	copy(out.Bytes(), x.Bytes())
	return eachPick(out, updates, indices, axis, func(inWhole, update []byte) {
		Combine(Add, out.DType(), inWhole, inWhole, update)
	})
}

func eachPick(whole, picks, indices *tensor.Tensor, axis int, f func(inWhole, inPicks []byte)) error {
	outer, length, inner := split(whole.Shape(), axis)
	positions, err := checkedIndices(indices, length, "index", "an axis of that length")
	if err != nil || picks.Len() == 0 {
		return err
	}
	inner *= whole.DType().Size()
	rest := picks.Bytes()
	for i := range outer {
		for _, position := range positions {
			f(whole.Bytes()[(i*length+int(position))*inner:][:inner], rest[:inner])
			rest = rest[inner:]
		}
	}
	return nil
}

// checkedIndices returns the elements of an integer tensor, if they all lie from 0 up to limit.
func checkedIndices(t *tensor.Tensor, limit int, noun, within string) ([]int64, error) {
	indices := make([]int64, t.Len())
	Convert(tensor.Int64, cast[byte](indices), t.DType(), t.Bytes())
	for position, index := range indices {
		if index < 0 || index >= int64(limit) {
			return nil, invalid.Argument("%s %d, at position %d, is out of range: it must be at least 0 and below %d for %s",
				noun, index, position, limit, within)
		}
	}
	return indices, nil
}

// GatherRows copies the given rows of src, each of size bytes, one after another into dst.
func GatherRows(dst, src []byte, rows []int, size int) {
	// Touching every row first lets their cache misses overlap.
	var touched byte
	for offset := 0; offset < min(size, 1024); offset += 64 {
		for _, row := range rows {
			touched |= src[row*size+offset]
		}
	}
	runtime.KeepAlive(touched)
	for i, row := range rows {
		copy(dst[i*size:][:size], src[row*size:])
	}
}
