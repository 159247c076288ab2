// Package digest sums up tensors, types, ops and graphs in 64 bits that are the same in every process. Digests find
// mistakes, and would not stand up to an attacker.
package digest

import (
	"hash/crc32"
	"math"
	"math/bits"
	"runtime"
	"sync"
	"weak"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/tensor"
)

// A Digest stands for all that has been added to it, in order. The zero value stands for nothing.
type Digest uint64

// Add returns d with one more word. For a given d, no two words give the same result.
func (d Digest) Add(word Digest) Digest {
	const odd = 0x9e3779b97f4a7c15
	mixed := (bits.RotateLeft64(uint64(d), 23) + 1) * odd
	mixed = (mixed ^ uint64(word)) * odd
	return Digest(mixed ^ mixed>>32)
}

// Text returns the digest of a short string.
func Text(text string) (d Digest) {
	for i := range len(text) {
		d = d.Add(Digest(text[i]))
	}
	return d
}

func ints[T ~int](values []T) Digest {
	d := Digest(len(values))
	for _, value := range values {
		d = d.Add(Digest(value))
	}
	return d
}

var castagnoli = sync.OnceValue(func() *crc32.Table { return crc32.MakeTable(crc32.Castagnoli) })

// Checksum returns the CRC-32C of a tensor's elements, which most processors compute at the speed of memory.
func Checksum(t *tensor.Tensor) uint32 { return crc32.Checksum(t.Bytes(), castagnoli()) }

// Tensor returns the digest of a tensor's type and elements.
func Tensor(t *tensor.Tensor) Digest {
	return Digest(t.DType()).Add(ints(t.Shape())).Add(Digest(Checksum(t)))
}

// Types returns the digest of the element types, and of the shapes on every replica.
func Types(types ...customdevice.Type) (d Digest) {
	for _, t := range types {
		d = d.Add(Digest(t.DType)).Add(ints(t.Shape()))
		if t.Ragged() {
			d = d.Add(Text(t.String()))
		}
	}
	return d
}

// Op returns the digest of an op's name, attributes and results' types.
func Op(op customdevice.Op) Digest {
	var attrs Digest // a sum, since a map has no order
	for name, value := range op.Attrs {
		attrs += Text(name).Add(attr(value))
	}
	return Text(op.Name).Add(attrs).Add(Types(op.Results...))
}

func attr(value any) Digest {
	switch value := value.(type) {
	case bool:
		if value {
			return 1
		}
	case int:
		return Digest(value)
	case float64:
		return Digest(math.Float64bits(value))
	case string:
		return Text(value)
	case []int:
		return ints(value)
	case tensor.DType:
		return Digest(value)
	case *tensor.Tensor:
		return Tensor(value)
	case *customdevice.Graph:
		return ofGraph(value).whole
	}
	return 0
}

// Collectives returns the digest of the types that a graph's collectives give.
func Collectives(g *customdevice.Graph) Digest { return ofGraph(g).collectives }

type graphDigests struct{ whole, collectives Digest }

// graphs holds the graphDigests of each graph that is alive, by weak pointer, since its constants may be large.
var graphs sync.Map

func ofGraph(g *customdevice.Graph) (d graphDigests) {
	if g == nil {
		return d
	}
	key := weak.Make(g)
	if known, ok := graphs.Load(key); ok {
		return known.(graphDigests)
	}
	d.whole = Types(g.Inputs()...).Add(ints(g.Outputs()))
	for _, n := range g.Nodes() {
		d.whole = d.whole.Add(Op(n.Op)).Add(ints(n.Operands))
		if def, err := customdevice.LookupOp(n.Op.Name); err == nil && def.Collective {
			d.collectives = d.collectives.Add(Types(n.Op.Results...))
		}
	}
	graphs.Store(key, d)
	runtime.AddCleanup(g, graphs.Delete, any(key))
	return d
}
