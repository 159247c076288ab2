package variable

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// CheckMirrored reads the mirrored variables from every replica, and fails with DataLoss if any differ in a bit, as
// after a fault of a device. The error names each variable, and the devices that differ from the majority.
func CheckMirrored(ctx context.Context, variables []*Variable) error {
	var problems []string
	err := eachDrifted(ctx, variables, func(_ *ops.Scope, v *Variable, parts []ops.Handle, agreed []bool) {
		var sides [2][]string
		for replica, part := range parts {
			side := &sides[map[bool]int{true: 1}[agreed[replica]]]
			*side = append(*side, fmt.Sprintf("%s (replica %d)", part.Device().Name().Short(), replica))
		}
		problems = append(problems, fmt.Sprintf("variable %q on %s differs from that on %s", v.name, strings.Join(sides[0], ", "), sides[1][0]))
	})
	if err == nil && problems != nil {
		return tensor.Errorf(tensor.DataLoss, "%s; repair it with variable.Resync, or restore a checkpoint", strings.Join(problems, "; "))
	}
	return err
}

// Resync gives every replica the value of each mirrored variable that most replicas hold. In a tie, as between two,
// the lowest replica wins, and may be the faulty one: a checkpoint is then the safer remedy.
func Resync(ctx context.Context, variables []*Variable) error {
	return eachDrifted(ctx, variables, func(s *ops.Scope, v *Variable, parts []ops.Handle, agreed []bool) {
		v.Assign(s, parallel.Replicate(s.On(v.device), parts[slices.Index(agreed, true)]))
	})
}

// eachDrifted calls f for each mirrored variable whose replicas differ, and says which of them are the majority.
func eachDrifted(ctx context.Context, variables []*Variable, f func(s *ops.Scope, v *Variable, parts []ops.Handle, agreed []bool)) error {
	return ops.Run(ctx, nil, func(s *ops.Scope) error {
		for _, v := range variables {
			value := v.Read(s)
			if value.Type().Kind == customdevice.PerDevice {
				continue
			}
			parts := parallel.UnpackReplicas(s, value)
			hashes, votes, winner := make([][sha256.Size]byte, len(parts)), map[[sha256.Size]byte]int{}, 0
			for replica, part := range parts {
				t, err := part.Read(ctx)
				if err != nil {
					return err
				}
				hashes[replica] = sha256.Sum256(t.Bytes())
				votes[hashes[replica]]++
			}
			if len(votes) == 1 {
				continue
			}
			for replica, hash := range hashes {
				if votes[hash] > votes[hashes[winner]] {
					winner = replica
				}
			}
			agreed := make([]bool, len(parts))
			for replica, hash := range hashes {
				agreed[replica] = hash == hashes[winner]
			}
			f(s, v, parts, agreed)
		}
		return nil
	})
}
