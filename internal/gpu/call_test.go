package gpu_test

import (
	"testing"

	"github.com/lockstep/lockstep/collective"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
)

func TestALoggingDeviceGetsTheTimeOfEachOpOfAGraph(t *testing.T) {
	logged := logging.New(device(t), logging.WithOnly("MatMul", "AllReduce"))
	step := asGraph(func(s *ops.Scope, in []ops.Handle) []ops.Handle {
		sum := parallel.AllReduce(s, ops.MatMul(s, in[0], in[0]), collective.Sum)
		return []ops.Handle{ops.MatMul(s, sum, sum)}
	})
	kit.Run(t, kit.Over(t, logged, kit.CPU(t, 0)), func(s *ops.Scope) {
		kit.Is(t, step(s, []ops.Handle{parallel.Pack(s, [][]float32{{1}}, [][]float32{{2}})})[0], [][]float32{{25}})
	})
	var timed []string
	for _, entry := range logged.Record() {
		if entry.Duration > 0 && !entry.Queued {
			timed = append(timed, entry.Name)
		}
	}
	kit.Equal(t, timed, []string{"MatMul", "AllReduce", "MatMul"})
}
