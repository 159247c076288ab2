package function

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/ops"
)

// An eager call holds all of its values until its step ends, which is several times what a traced one needs. A call is
// heavy if that is much memory, and so much work for each op that tracing it adds little.
const (
	heavyBytes      = 32 << 20
	heavyBytesPerOp = 64 << 10
	eagerFactor     = 4
)

// A footprint is the bytes of a call's arguments, and of all the values that it makes, on its first replica.
type footprint struct {
	args, values float64
	ops          int
}

func bytesOf(t customdevice.Type) float64 { return float64(t.ShapeOn(0).Len() * t.DType.Size()) }

func argumentBytes(args []ops.Handle) (bytes float64) {
	for _, arg := range args {
		bytes += bytesOf(arg.Type())
	}
	return bytes
}

func footprintOf(args []ops.Handle, g *customdevice.Graph) footprint {
	f := footprint{args: argumentBytes(args), ops: len(g.Nodes())}
	for _, n := range g.Nodes() {
		def, err := customdevice.LookupOp(n.Op.Name)
		if err != nil || def.View || n.Op.Name == customdevice.OpConst {
			continue
		}
		for _, t := range n.Op.Results {
			f.values += bytesOf(t)
		}
	}
	return f
}

// footprints tells a call's footprint from those of the calls with the smallest and the largest arguments so far. Beyond
// those it guesses high, since a call that is traced for that corrects the guess.
type footprints struct{ smallest, largest footprint }

func (k *footprints) add(f footprint) {
	first := k.largest.ops == 0
	if first || f.args <= k.smallest.args {
		k.smallest = f
	}
	if first || f.args >= k.largest.args {
		k.largest = f
	}
}

func (k *footprints) heavy(args float64) bool {
	low, high := k.smallest, k.largest
	values := low.values
	switch {
	case args > high.args:
		ratio := args / max(high.args, 1)
		values = high.values * ratio * ratio // as in attention
	case args > low.args:
		values += (high.values - low.values) * (args - low.args) / (high.args - low.args)
	}
	least := max(heavyBytes, heavyBytesPerOp*float64(high.ops))
	if high.values >= least {
		least = min(least, high.values/eagerFactor) // so that no smaller call takes more than the largest does
	}
	return values >= least
}
