package optest

import (
	"maps"
	"sync"

	"github.com/lockstep/lockstep/customdevice"
)

type attrs = customdevice.Attrs

// A call is one replica's application of an op.
type call struct {
	attrs
	in      []Array
	replica int
	all     [][]Array // every replica's operands
}

func (c call) axis() int { return fromEnd(c.Int("axis"), len(c.in[0].Shape)) }

type definition func(c call) []Array

func one(f func(c call) Array) definition { return func(c call) []Array { return []Array{f(c)} } }

var definitions = sync.OnceValue(func() map[string]definition {
	all := map[string]definition{}
	for _, group := range []map[string]definition{elementwise(), sources(), layouts(), reductions(), windows(), collectives()} {
		maps.Copy(all, group)
	}
	return all
})

// Apply returns each replica's results of an op, from each replica's operands, which must be valid for it.
func Apply(name string, attributes customdevice.Attrs, operands [][]Array) [][]Array {
	results := make([][]Array, len(operands))
	for replica, in := range operands {
		results[replica] = definitions()[name](call{attributes, in, replica, operands})
	}
	return results
}
