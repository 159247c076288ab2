package train_test

import (
	"bytes"
	"context"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

// digestsOf runs a job, and returns what it has written.
func digestsOf(job train.Job) string {
	defer destroy(job)
	var log strings.Builder
	job.Digests = &log
	kit.Must(train.Fit(context.Background(), job))
	return log.String()
}

func compared(first, second string) variable.Comparison {
	return kit.Must(variable.CompareDigests(strings.NewReader(first), strings.NewReader(second)))
}

func TestDigestsDoNotDependOnPlacementShardingOrTracing(t *testing.T) {
	for _, job := range []maker{withAll.job, sparseRecipes[1].clickJob} {
		want := digestsOf(job(kit.Parallel(t, 5), false))
		kit.Equal(t, compared(want, want), variable.Comparison{Equal: 4, Step: 3, Variables: []string{}})
		kit.Equal(t, digestsOf(job(logging.New(kit.Sharding(t, cpus(t, 5)...)), true)), want)
		for _, sharded := range []bool{false, true} {
			inProcesses(t, []int{2, 1, 2}, func(process int, d customdevice.Device) any {
				kit.Equal(t, digestsOf(job(d, false)), map[int]string{0: want}[process])
				return nil
			}, shardingIf(sharded))
		}
	}
}

func TestDigestsNameTheStepAndTheVariableThatAHookChanges(t *testing.T) {
	job := withAdam.job(kit.Parallel(t, 2), false)
	changed := job.Optimizer.Parameters()[2]
	job.AfterStep = func(p train.Progress) error {
		if p.Steps != 2 {
			return nil
		}
		return ops.Run(t.Context(), job.Device, func(s *ops.Scope) error {
			changed.Assign(s, ops.Neg(s, changed.Read(s)))
			return nil
		})
	}
	got := compared(digestsOf(withAdam.job(kit.Parallel(t, 2), false)), digestsOf(job))
	kit.Equal(t, got, variable.Comparison{Equal: 2, Step: 2, Variables: []string{changed.Name()}})
}

func TestAJobThatStopsAndResumesHasTheDigestsOfOneThatDoesNot(t *testing.T) {
	folder := t.TempDir()
	run := func(stopAfter int) (log string) {
		inProcesses(t, []int{1, 1}, func(process int, d customdevice.Device) any {
			job := withAdam.job(d, false)
			job.Checkpoints = variable.NewCheckpoints(variable.Folder(folder))
			job.AfterStep = func(p train.Progress) error {
				return map[bool]error{true: train.ErrStop}[process == 1 && p.Steps == stopAfter]
			}
			if own := digestsOf(job); process == 0 {
				log = own
			}
			return nil
		})
		return log
	}
	whole, first := digestsOf(withAdam.job(kit.Parallel(t, 2), false)), run(1)
	kit.Equal(t, compared(whole, first).Equal, 2)
	kit.Equal(t, compared(whole, first+run(0)), compared(whole, whole))
}

type fullDisk struct{}

func (fullDisk) Write([]byte) (int, error) {
	return 0, tensor.Errorf(tensor.ResourceExhausted, "the disk is full")
}

func TestDigestsThatCannotBeWrittenEndTheJobEverywhere(t *testing.T) {
	inProcesses(t, []int{1, 1}, func(process int, d customdevice.Device) any {
		job := withAdam.job(d, false)
		job.Digests = fullDisk{}
		_, err := train.Fit(t.Context(), job)
		kit.Error(t, err, tensor.ResourceExhausted, "digests of step 0", "the disk is full")
		job.Digests = &bytes.Buffer{}
		if process == 1 {
			job.Digests = nil
		}
		_, err = train.Fit(t.Context(), job)
		kit.Error(t, err, tensor.InvalidArgument, "writing digests")
		return nil
	})
}
