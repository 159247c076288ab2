package main

import (
	"context"
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/internal/cancellation"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

func TestAnInterruptionClaimsOnlyTheCheckpointThatThereIs(t *testing.T) {
	signalled, cancel := context.WithCancel(t.Context())
	cancel()
	echo := tensor.Errorf(tensor.Canceled, "member 2 gave up: an id is out of range")
	const isSaved = `interrupted after step 4, which is saved in "run"; run the same command to go on`
	for name, c := range map[string]struct {
		ctx        context.Context
		err        error
		steps      int
		checkpoint string
		trained    bool
		want       string
	}{
		"another rank's failure": {t.Context(), echo, 4, "run", false, echo.Error()},
		"another rank's signal":  {t.Context(), cancellation.Saved{Err: echo}, 4, "run", false, isSaved},
		"a save that fails":      {signalled, errors.New("the disk is full"), 4, "run", false, "the disk is full"},
		"before the first step":  {signalled, context.Canceled, 0, "run", false, "interrupted"},
		"without a save":         {signalled, context.Canceled, 4, "run", false, "interrupted after step 4; run the same command to go on from the last checkpoint"},
		"in the evaluation":      {signalled, context.Canceled, 4, "run", true, isSaved},
		"without a folder":       {signalled, context.Canceled, 4, "", true, "interrupted after step 4; with --checkpoint, a run can go on from there"},
	} {
		t.Run(name, func(t *testing.T) {
			tr := trainer{trainFlags: &trainFlags{checkpoint: c.checkpoint}, result: trainResult{Steps: c.steps}, trained: c.trained}
			kit.Equal(t, tr.explainInterruption(c.ctx, c.err).Error(), c.want)
		})
	}
}

func TestASignalAtTheStartSavesNothingAndClaimsNothing(t *testing.T) {
	signalled, cancel := context.WithCancel(t.Context())
	cancel()
	folder := t.TempDir()
	var out, log strings.Builder
	status := run(signalled, []string{"train", "--steps", "2", "--checkpoint", folder}, &out, &log)
	kit.Equal(t, []any{status, out.String(), log.String(), len(kit.Must(os.ReadDir(folder)))}, []any{1, "", "lockstep: interrupted\n", 0})
}
