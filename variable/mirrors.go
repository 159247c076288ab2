package variable

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/internal/sharded"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// CheckMirrored reads the mirrored variables from every replica, and fails with DataLoss if any differ in a bit, as
// after a fault of a device. The error names each variable, and the devices that differ from the majority.
func CheckMirrored(ctx context.Context, variables []*Variable) error {
	var problems []string
	err := eachDrifted(ctx, variables, func(_ *ops.Scope, v *Variable, copies []copyOf, winner int) {
		var odd []string
		for _, c := range copies {
			if c.Hash != copies[winner].Hash {
				odd = append(odd, c.Where)
			}
		}
		problems = append(problems, fmt.Sprintf("variable %q on %s differs from that on %s", v.name, strings.Join(odd, ", "), copies[winner].Where))
	})
	if err == nil && problems != nil {
		return tensor.Errorf(tensor.DataLoss, "%s; repair it with variable.Resync, or restore a checkpoint", strings.Join(problems, "; "))
	}
	return err
}

// Resync gives every replica the value of each mirrored variable that most replicas hold. In a tie, as between two,
// the lowest replica wins, and may be the faulty one: a checkpoint is then the safer remedy. A replica that has lost its
// value has no say. If a variable is lost everywhere, or a per-device or sharded one anywhere, the error is DataLoss.
func Resync(ctx context.Context, variables []*Variable) error {
	return eachDrifted(ctx, variables, func(s *ops.Scope, v *Variable, copies []copyOf, winner int) {
		if s = s.On(v.device); job.Processes(v.device) != nil {
			v.Assign(s, parallel.Broadcast(s, parallel.Vary(s, v.Read(s)), winner))
		} else {
			v.Assign(s, parallel.Replicate(s, copies[winner].value))
		}
	})
}

// A copyOf is one replica's value of a variable.
type copyOf struct {
	Where string
	Hash  string // "" if it is lost
	value *tensor.Tensor
}

// eachDrifted calls f for each mirrored variable whose replicas differ, with the first replica of the majority.
func eachDrifted(ctx context.Context, variables []*Variable, f func(s *ops.Scope, v *Variable, copies []copyOf, winner int)) error {
	variables, err := distinct(variables)
	if err != nil {
		return err
	}
	return ops.Run(ctx, nil, func(s *ops.Scope) error {
		for _, v := range variables {
			copies, err := v.copies(s)
			if err != nil {
				return err
			}
			votes, winner := map[string]int{}, 0
			for _, c := range copies {
				votes[c.Hash]++
			}
			hasCopies := v.typ.Kind == customdevice.Mirrored && !v.Sharded()
			if lost := votes[""]; lost == len(copies) || lost > 0 && !hasCopies {
				return tensor.Errorf(tensor.DataLoss, "%s variable %q is lost on %d of %d replicas; restore a checkpoint", v.layout(), v.name, lost, len(copies))
			}
			if len(votes) == 1 || !hasCopies {
				continue
			}
			votes[""] = 0
			for replica, c := range copies {
				if votes[c.Hash] > votes[copies[winner].Hash] {
					winner = replica
				}
			}
			f(s, v, copies, winner)
		}
		return nil
	})
}

// copies keeps only the first tensor of each hash.
func (v *Variable) copies(s *ops.Scope) (own []copyOf, err error) {
	first, _ := customdevice.Span(v.device)
	seen := map[string]bool{}
	value := v.Read(s)
	if v.Sharded() {
		value = sharded.Parts(s, value)
	}
	for i, part := range parallel.UnpackReplicas(s, value) {
		t, err := part.Read(s.Context())
		if err != nil && (s.Err() != nil || !errors.Is(err, tensor.DataLoss)) {
			return nil, err
		}
		c := copyOf{Where: fmt.Sprintf("%s (replica %d)", part.Device().Name().Short(), first+i)}
		if err == nil {
			c.Hash = fmt.Sprintf("%x", sha256.Sum256(t.Bytes()))
		}
		if !seen[c.Hash] {
			seen[c.Hash], c.value = true, t
		}
		own = append(own, c)
	}
	all, err := job.Gather(s.Context(), job.Processes(v.device), job.Mirrors, own, nil)
	return slices.Concat(all...), err
}
