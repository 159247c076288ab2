package ops

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/digest"
	"github.com/lockstep/lockstep/internal/facts"
	"github.com/lockstep/lockstep/tensor"
)

// A joint is a step's part on a device that spans processes.
//
// Within one process, types keep a mirrored value the same on every replica. Across processes they cannot, since each
// process brings its own constants. So each mirrored value there has a lineage: a digest of the ops and host data that
// made it. Values of one lineage are equal, and the processes need to compare the elements only where lineages differ.
type joint struct {
	facts.JointStep
	line     string        // that first used the device
	meetings digest.Digest // numbers the ops in which replicas may meet; guarded by the step's mutex
	writes   []facts.Write // filled when the step is prepared
}

// derive sets the lineage of an op's mirrored results.
func (j *joint) derive(def *customdevice.OpDef, op customdevice.Op, operands, results []Handle) {
	if !slices.ContainsFunc(op.Results, func(t customdevice.Type) bool { return t.Kind == customdevice.Mirrored }) {
		return
	}
	lineage := digest.Op(op)
	if def.Collective || def.Name == customdevice.OpCall {
		j.meetings++
		lineage = lineage.Add(digest.Digest(j.Number())).Add(j.meetings)
	}
	switch {
	case def.Collective: // every replica gets the same, whatever each gave
	case def.Foreign: // nothing is known of a value from another device
		lineage = digest.Digest(rand.Uint64())
	default:
		for _, h := range operands {
			if h.value.typ.Kind == customdevice.Mirrored {
				lineage = lineage.Add(digest.Digest(h.value.lineage))
			} else {
				lineage = lineage.Add(digest.Types(h.value.typ))
			}
		}
	}
	for i, h := range results {
		h.value.lineage = uint64(lineage.Add(digest.Digest(i)))
	}
}

// propose has the vote compare a value that the step would give to a variable.
func (st *step) propose(variable string, h Handle) {
	j := h.value.target.joint
	if j == nil || h.value.typ.Kind != customdevice.Mirrored {
		return
	}
	read := func() (*tensor.Tensor, error) {
		t, err := h.Read(context.WithoutCancel(st.ctx))
		if err == nil {
			h.value.lineage = uint64(digest.Tensor(t)) // so that what follows from it need not be read too
		}
		return t, err
	}
	j.writes = append(j.writes, facts.Write{Variable: variable, Lineage: h.value.lineage, Read: read})
}

// vote returns an error unless the step has succeeded in all the processes of its devices.
func (st *step) vote(err error) error {
	for _, j := range st.joints {
		what := fmt.Sprintf("that of %s with seed %d and number %d", j.line, st.random.seed, st.random.number)
		err = j.Vote(st.ctx, what, j.writes, err)
		j.writes = nil
	}
	return err
}
