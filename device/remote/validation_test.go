package remote_test

import (
	"context"
	"iter"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

// A hookedSource does something whenever an epoch begins.
type hookedSource struct {
	dataset.Source
	hook func()
}

func (h hookedSource) Epoch(ctx context.Context, from dataset.Cursor) iter.Seq2[dataset.Batch, error] {
	h.hook()
	return h.Source.Epoch(ctx, from)
}

func TestAWorkerLostDuringAValidationChangesNoResult(t *testing.T) {
	t.Parallel()
	for message, options := range map[string][]variable.Option{"moved a replica": nil, "went back": {variable.WithValuePerDevice()}} {
		run := func(lostAt int) []any {
			cluster, workers := processes(t, 2)
			job, seen, log := counting(t, nil, kit.Over(t, cluster.Replicas(2)...), options...)
			steps := 0
			job.AfterStep = func(p train.Progress) error {
				steps = p.Steps
				return nil
			}
			heldOut := hookedSource{job.Data, func() {
				if steps == lostAt {
					workers[1].kill()
				}
			}}
			job.Steps, job.Average = 5, train.Average{Decay: 0.5}
			job.Validation = train.Validation{Data: heldOut, Maximize: "loss", KeepBest: true, Plateau: train.Plateau{Patience: 1}}
			job.Checkpoints, job.CheckpointEvery = variable.NewCheckpoints(variable.Folder(t.TempDir())), 3
			p := kit.Must(train.Fit(t.Context(), job))
			kit.Equal(t, strings.Contains(log.String(), message), lostAt > 0)
			var weights strings.Builder
			kit.OK(t, variable.WriteWeights(t.Context(), &weights, append(job.Optimizer.Parameters(), seen)))
			return []any{p, weights.String()}
		}
		want := run(-1)
		kit.Equal(t, run(4), want)
		kit.Equal(t, run(5), want) // in the validation at the job's end
	}
}
