package job

import (
	"math/rand/v2"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/digest"
)

// Within one process, types keep a mirrored value the same on every replica. Across processes they cannot, since each
// process brings its own constants. So each mirrored value there has a lineage: a digest of the ops and host data that
// made it. Values of one lineage are equal, and the processes need to compare the elements only where lineages differ.

// OperandLineage returns what an operand adds to the lineage of an op's results.
func OperandLineage(t customdevice.Type, lineage digest.Digest) digest.Digest {
	if t.Kind == customdevice.Mirrored {
		return lineage
	}
	return digest.Types(t) // only its shapes can reach a mirrored result
}

// Derive returns the lineage of an op's mirrored results, given a digest of its operands' in order. Calls must not overlap.
func (s *Step) Derive(def *customdevice.OpDef, op customdevice.Op, operands digest.Digest) digest.Digest {
	if !slices.ContainsFunc(op.Results, func(t customdevice.Type) bool { return t.Kind == customdevice.Mirrored }) {
		return 0
	}
	lineage := digest.Op(op)
	if mayMeet(def) {
		s.meetings++
		lineage = lineage.Add(digest.Digest(s.number)).Add(s.meetings)
	}
	switch {
	case def.Collective: // every replica gets the same, whatever each gave
		return lineage
	case def.Foreign: // nothing is known of a value from another device
		return digest.Digest(rand.Uint64())
	}
	return lineage.Add(operands)
}
