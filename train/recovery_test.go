package train_test

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

var (
	seeds    = flag.Int("seeds", 0, "how many seeds of faults each job is to survive")
	onlySeed = flag.Int("seed", -1, "the one seed of faults to run")
)

// A faultedJob is six steps of a recommender in two epochs, with a last batch that leaves some replicas no example.
type faultedJob struct {
	widths                   []int         // the replicas of each rank
	timeout                  time.Duration // under 30 s, calls also time out among ranks that are all still connected
	sparse, sharded, reduced bool
	steps                    int // that it takes, if it stops early
	edit                     func(*train.Job)
}

var faultedJobs = map[string]faultedJob{
	"plain":   {widths: []int{1, 2, 1}, timeout: time.Second},
	"sharded": {widths: []int{2, 1, 1}, timeout: time.Second, sharded: true},
	"sparse": {
		widths: []int{1, 1, 1}, timeout: 10 * time.Minute, sparse: true,
		edit: func(job *train.Job) { job.SaveInBackground, job.MaxGradientNorm = true, 0.1 },
	},
	"both, in parts": {
		widths: []int{1, 1, 1}, timeout: time.Minute, sparse: true, sharded: true,
		edit: func(job *train.Job) { job.SaveInBackground, job.MicroBatch = true, 3 },
	},
	"validated after each epoch": {
		widths: []int{1, 2}, timeout: time.Second, sharded: true, steps: 9,
		edit: func(job *train.Job) { // the loss falls, so no validation after the first is an improvement
			job.Epochs, job.Schedule, job.CheckpointEvery = 5, train.Constant(0.1), 3
			job.Validation = train.Validation{Data: job.Data, Maximize: "loss", KeepBest: true, Patience: 2, Plateau: train.Plateau{Patience: 1}}
		},
	},
	"validated and averaged": {
		widths: []int{1, 1, 1}, timeout: time.Minute, sparse: true,
		edit: func(job *train.Job) {
			job.SaveInBackground, job.MicroBatch, job.Average = true, 3, train.Average{Decay: 0.6, After: 1}
			job.Validation = train.Validation{Data: job.Data, Every: 4, KeepBest: true}
		},
	},
	"eager, with a reducer and digests": {
		widths: []int{1, 1}, timeout: time.Second, reduced: true,
		edit: func(job *train.Job) { job.Eager, job.Digests = true, io.Discard },
	},
}

var quiet = slog.New(slog.DiscardHandler)

func (f faultedJob) run(ctx context.Context, rank *testutil.Rank) (string, error) {
	var devices []customdevice.Device
	for i := range f.widths[rank.Index()] {
		devices = append(devices, rank.Device(cpu.New(i)))
	}
	waiting := parallel.WithCollectives(collective.WithTimeout(f.timeout), collective.WithStallWarning(f.timeout/3, quiet))
	d, err := parallel.Join(ctx, rank.Transport(), devices, waiting, shardingIf(f.sharded))
	if err != nil {
		return "", err
	}
	defer d.Close() //nolint:errcheck // over CPU devices, it cannot fail
	job, err := f.job(ctx, d)
	if err != nil {
		return "", err
	}
	job.Checkpoints = variable.NewCheckpoints(rank.Store(), variable.WithNewestKept(2), variable.WithLogger(quiet))
	job.AfterStep = func(p train.Progress) error { return rank.Record(p.Steps, variablesOf(job)) }
	p, err := train.Fit(ctx, job)
	if err != nil {
		return "", err
	}
	if want := cmp.Or(f.steps, 6); p.Steps != want {
		return "", fmt.Errorf("it took %d steps, and not %d", p.Steps, want)
	}
	hash := sha256.New()
	err = variable.WriteWeights(ctx, hash, job.Optimizer.Parameters())
	return fmt.Sprintf("%d steps, %d examples, loss %v, validations %v and %v, weights %x", p.Steps, p.Examples, p.Loss, p.Validation, p.Best, hash.Sum(nil)), err
}

func (f faultedJob) job(ctx context.Context, d customdevice.Device) (job train.Job, err error) {
	const rows, examples = 1100, 12 // the table has two blocks
	model, parameters, err := nn.Build(ctx, d, 1, func(b *nn.Builder) nn.Layer {
		return nn.Sequential{nn.NewEmbeddingBag(b, "table", rows, 4), nn.Dropout(0.25), nn.NewDense(b, "out", 4, 3)}
	})
	if err != nil {
		return job, err
	}
	ids, labels := make([][2]int, examples), make([]int, examples)
	for i := range ids {
		ids[i], labels[i] = [2]int{i % 3, rows - 1 - 17*i}, i%3
	}
	start, stop := customdevice.Span(d)
	job = train.Job{
		Data: kit.Must(dataset.NewTable([]any{ids, labels}, 5, dataset.WithShuffle(1), dataset.WithPartition(start, stop, customdevice.Replicas(d)))),
		Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
			return ops.CrossEntropy(s, model.Forward(s, in[0]), in[1])
		},
		Schedule: train.Cosine(0.1, 6), Epochs: 2, Seed: 7, Sparse: f.sparse, CheckpointEvery: 2, Logger: quiet,
	}
	if f.edit != nil {
		f.edit(&job)
	}
	job.Optimizer, err = train.NewAdagrad(ctx, parameters)
	if err == nil && f.reduced {
		job.Reducer, err = train.NewPowerSGD(ctx, parameters, 1)
	}
	return job, err
}

func TestFitSurvivesFaults(t *testing.T) {
	which := testutil.WithSeeds(kit.Size(100, 8))
	if *seeds > 0 {
		which = testutil.WithSeeds(*seeds)
	}
	if *onlySeed >= 0 {
		which = testutil.WithOnlySeed(uint64(*onlySeed))
	}
	for name, f := range faultedJobs {
		t.Run(name, func(t *testing.T) {
			kit.OK(t, testutil.CheckRecovery(t, testutil.Cluster{Ranks: len(f.widths)}, f.run, which))
		})
	}
}

func TestASeedRepeatsWhenAndHowEachRankEnds(t *testing.T) {
	f := faultedJobs["sharded"]
	endings := func() (all []string) {
		var mu sync.Mutex
		kit.OK(t, testutil.CheckRecovery(t, testutil.Cluster{Ranks: len(f.widths)}, func(ctx context.Context, rank *testutil.Rank) (string, error) {
			result, err := f.run(ctx, rank)
			mu.Lock()
			defer mu.Unlock()
			all = append(all, fmt.Sprint(time.Now().UnixNano(), rank.Index(), err == nil))
			return result, err
		}, testutil.WithSeeds(max(*seeds, kit.Size(20, 3)))))
		return slices.Sorted(slices.Values(all))
	}
	kit.Equal(t, endings(), endings())
}

// The library is built again, with steps that commit whatever has become of them in the other processes.
func TestWithoutTheVoteFitDoesNotSurvive(t *testing.T) {
	kit.SkipIfShort(t)
	const vote = "err = j.Vote(st.ctx, what, j.writes, err)"
	original, changed := kit.Must(filepath.Abs("../internal/step/vote.go")), filepath.Join(t.TempDir(), "vote.go")
	source := string(kit.Must(os.ReadFile(original)))
	kit.Equal(t, strings.Count(source, vote), 1)
	kit.OK(t, os.WriteFile(changed, []byte(strings.Replace(source, vote, "_ = what", 1)), 0o600))
	overlay := filepath.Join(t.TempDir(), "overlay.json")
	kit.OK(t, os.WriteFile(overlay, kit.Must(json.Marshal(map[string]any{"Replace": map[string]string{original: changed}})), 0o600))
	out, err := exec.CommandContext(t.Context(), kit.Program(t, "go"), "test", "-vet=off", "-overlay", overlay, "-run", "TestFitSurvivesFaults/^plain$", "-seeds", "1000").CombinedOutput()
	if err == nil || !strings.Contains(string(out), "the fewest faults that it takes:\n") {
		t.Errorf("got %v and %s", err, out)
	}
	t.Logf("%s", out)
}
