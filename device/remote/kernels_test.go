package remote_test

import (
	"fmt"
	"log/slog"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/device/remote"
	"github.com/lockstep/lockstep/internal/arithmetic"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/train"
)

func TestAMixOfRevisionsIsNamedAndWarnedOf(t *testing.T) {
	plain := cpu.Kernels()
	first, own := plain+"/r1", fmt.Sprintf("%s/r%d", plain, arithmetic.Revision)
	old := []remote.Option{remote.AsFirstRelease("Exp")}
	negate := func(t *testing.T, _ *network, cluster *remote.Cluster) {
		kit.Run(t, kit.Over(t, cluster.Replicas(4)...), func(s scope) { ops.Neg(s, kit.Scalar(s, 1)) })
	}
	fallBack := func(t *testing.T, _ *network, cluster *remote.Cluster) {
		kit.Run(t, task(cluster, 1), func(s scope) { kit.Is(t, ops.Exp(s, ops.Exp(s, kit.Scalar(s, -200))), float32(1)) })
	}
	for name, c := range map[string]struct {
		a, b []remote.Option
		work func(*testing.T, *network, *remote.Cluster)
		want []string
	}{
		"both new":            {nil, nil, negate, []string{plain, plain}},
		"both old":            {old, old, negate, []string{plain, plain}},
		"one of each":         {old, nil, negate, []string{first, own}},
		"an op in the client": {old, old, fallBack, []string{first, first + "+" + own}},
		"a replica in the client": {old, old, func(t *testing.T, _ *network, cluster *remote.Cluster) {
			kit.OK(t, sumOfIndices(t, kit.Over(t, task(cluster, 0), kit.CPU(t, 0), kit.CPU(t, 1)), 3))
		}, []string{first + "+" + own, first}},
		"back as another release": {old, old, func(t *testing.T, n *network, cluster *remote.Cluster) {
			d := kit.Over(t, cluster.Replicas(4)...)
			n.host("a").kill()
			n.start("a")
			kit.OK(t, train.Retry(t.Context(), d, nil, unlogged, func() error { return sumOfIndices(t, d, 4) }))
		}, []string{first + "+" + own, first}},
	} {
		t.Run(name, func(t *testing.T) {
			onNetwork(t, func(t *testing.T, n *network) {
				var log strings.Builder
				cluster := n.connect([]*host{n.start("a", c.a...), n.start("b", c.b...)}, remote.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
				c.work(t, n, cluster)
				kit.Equal(t, cluster.Kernels(), c.want)
				kit.Equal(t, strings.Count(log.String(), "round differently"), map[bool]int{true: 1}[c.want[0] != plain])
			})
		})
	}
}
