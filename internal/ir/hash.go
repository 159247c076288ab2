package ir

import (
	"hash/maphash"
	"math"
	"math/bits"

	"github.com/lockstep/lockstep/tensor"
)

// These hashes are for caches within one process. Equal things hash alike, and a cache compares what it finds.

var seed = maphash.MakeSeed()

// Mix returns a hash of an earlier one followed by a word.
func Mix(hash, word uint64) uint64 {
	const golden = 0x9e3779b97f4a7c15 // 2⁶⁴ over the golden ratio
	high, low := bits.Mul64(hash^word^golden, golden)
	return high ^ low
}

func mixAll(hash uint64, ints []int) uint64 {
	hash = Mix(hash, uint64(len(ints)))
	for _, n := range ints {
		hash = Mix(hash, uint64(n))
	}
	return hash
}

// Hash returns a hash of the element type, the kind and the shapes.
func (t Type) Hash() uint64 {
	if t.shared == nil {
		return 0
	}
	return t.shared.hash + uint64(t.DType)<<1 + uint64(t.Kind)
}

// Hash returns a hash of the attributes, unless one is a tensor or a graph, which no cache should keep alive.
func (a Attrs) Hash() (sum uint64, ok bool) {
	if len(a) == 0 {
		return 0, true
	}
	for name, value := range a {
		var word uint64
		switch value := value.(type) {
		case bool:
			word = maphash.Comparable(seed, value)
		case int:
			word = uint64(value)
		case float64:
			word = math.Float64bits(value)
		case string:
			word = maphash.String(seed, value)
		case []int:
			word = mixAll(0, value)
		case tensor.DType:
			word = uint64(value)
		default:
			return 0, false
		}
		sum += Mix(maphash.String(seed, name), word) // a sum, since a map has no order
	}
	return sum, true
}
