package step

import (
	"context"
	"fmt"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/digest"
	"github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/tensor"
)

// A joint is a step's part on a device that spans processes.
type joint struct {
	*job.Step
	line   string      // that first used the device
	writes []job.Write // filled when the step is prepared
}

// derive sets the lineage of an op's results. It needs the step's mutex.
func (j *joint) derive(def *customdevice.OpDef, op customdevice.Op, operands, results []Handle) {
	var inputs digest.Digest
	for _, h := range operands {
		inputs = inputs.Add(job.OperandLineage(h.value.bufferType(), h.value.lineage))
	}
	lineage := j.Derive(def, op, inputs)
	for i, h := range results {
		h.value.lineage = lineage.Add(digest.Digest(i))
	}
}

// propose has the vote compare a value that the step would give to a variable.
func (st *step) propose(variable string, h Handle) {
	j := h.value.target.joint
	if j == nil || h.value.bufferType().Kind != customdevice.Mirrored {
		return
	}
	read := func() (*tensor.Tensor, error) {
		t, err := h.Read(context.WithoutCancel(st.ctx))
		if err == nil {
			h.value.lineage = digest.Tensor(t) // so that what follows from it need not be read too
		}
		return t, err
	}
	j.writes = append(j.writes, job.Write{Variable: variable, Lineage: h.value.lineage, Read: read})
}

// vote returns an error unless the step has succeeded in all the processes of its devices.
func (st *step) vote(err error) error {
	for _, j := range st.joints {
		what := fmt.Sprintf("that of %s with seed %d and number %d", j.line, st.Seed, st.Number)
		err = j.Vote(st.ctx, what, j.writes, err)
		j.writes = nil
	}
	return err
}
