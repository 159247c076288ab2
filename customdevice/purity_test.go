package customdevice_test

import (
	"testing"

	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/optest"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
)

func TestNoOpWithAnEffectOrAPlaceIsPure(t *testing.T) {
	for _, def := range builtInOps {
		op, err := optest.Lookup(def.Name)
		kit.OK(t, err)
		seesReplicas := def.Collective || def.Attrs["offsets"] != "" || op.ReadsRank
		if def.Pure != (!op.HasEffect && !seesReplicas) || def.JointlyPure != (!op.HasEffect && seesReplicas) {
			t.Errorf("%s is pure: %t, and jointly pure: %t; compare HasEffect and ReadsRank in its entry in internal/optest",
				def.Name, def.Pure, def.JointlyPure)
		}
	}
}

func TestATraceDropsAndSharesJointlyPureOpsButKeepsEffects(t *testing.T) {
	f := function.New("f", func(s *ops.Scope, _ []ops.Handle) []ops.Handle {
		parallel.Barrier(s)
		parallel.AllGather(s, parallel.DeviceIndex(s))
		return []ops.Handle{parallel.DeviceIndex(s), parallel.DeviceIndex(s)}
	})
	kit.Run(t, kit.Parallel(t, 2), func(s *ops.Scope) {
		var names []string
		for _, n := range kit.Must(f.Graph(s)).Nodes() {
			names = append(names, n.Op.Name)
		}
		kit.Equal(t, names, []string{"Barrier", "DeviceIndex"})
		kit.Parts(t, s, f.Call(s)[1], int32(0), int32(1))
	})
}
