//go:build unix

package main

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	kit "github.com/lockstep/lockstep/internal/testkit"
)

const asCommand = "LOCKSTEP_TEST_AS_COMMAND"

// init lets a test start this binary as the command.
func init() {
	if os.Getenv(asCommand) != "" {
		main()
	}
}

// startUntil starts the command, and waits until it has a checkpoint of a step after the given one.
func startUntil(t *testing.T, folder string, after int, args []string) (cmd *exec.Cmd, log *strings.Builder) {
	cmd, log = exec.CommandContext(t.Context(), os.Args[0], append([]string{"train"}, args...)...), &strings.Builder{}
	cmd.Env, cmd.Stderr = append(os.Environ(), asCommand+"=1"), log
	kit.OK(t, cmd.Start())
	for deadline := time.Now().Add(time.Minute); newestStep(folder) <= after; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("no checkpoint came")
		}
	}
	return cmd, log
}

func newestStep(folder string) (step int) {
	for _, path := range kit.Must(filepath.Glob(filepath.Join(folder, "checkpoint-*"))) {
		kit.Must(fmt.Sscanf(filepath.Base(path), "checkpoint-%d", &step))
	}
	return step
}

func TestARunThatIsKilledAgainAndAgainEndsAsAnUnbrokenOne(t *testing.T) {
	folder, random := t.TempDir(), rand.New(rand.NewPCG(1, 1))
	args := []string{"--model", "cnn", "--batch", "3", "--replicas", "2", "--lr", "0.002", "--checkpoint", folder, "--checkpoint-every", "1"}
	for range 5 {
		cmd, _ := startUntil(t, folder, newestStep(folder), args)
		time.Sleep(time.Duration(random.IntN(10_000)) * time.Microsecond)
		kit.OK(t, cmd.Process.Kill())
		_ = cmd.Wait() // it was killed
	}
	cmd, log := startUntil(t, folder, newestStep(folder), append(args, "--checkpoint-every", "3"))
	kit.OK(t, cmd.Process.Signal(os.Interrupt))
	if err := cmd.Wait(); err == nil || !strings.Contains(log.String(), fmt.Sprintf("interrupted after step %d, which is saved", newestStep(folder))) {
		t.Errorf("an interrupt gave %v and %q", err, log)
	}

	saved := newestStep(folder)
	args = append(args, "--steps", fmt.Sprint(saved+2))
	resumed, _ := trainJSON(t, args...)
	unbroken, _ := trainJSON(t, append(args, "--checkpoint", t.TempDir(), "--checkpoint-every", "1000")...)
	kit.Equal(t, []any{resumed.WeightsSHA256, resumed.ResumedAtStep, len(kit.Must(os.ReadDir(folder)))}, []any{unbroken.WeightsSHA256, saved, 3})

	_, stderr, _ := lockstep(t, append([]string{"train"}, append(args, "--batch", "4", "--model", "mlp", "--seed", "1")...)...)
	for _, words := range []string{`--batch was "3" and is now "4"`, `--model was "cnn"`, "seed was 0"} {
		if !strings.Contains(stderr, words) {
			t.Errorf("%q does not say %q", stderr, words)
		}
	}
	newest := filepath.Join(folder, fmt.Sprintf("checkpoint-%09d.safetensors", saved+2))
	started, _ := trainJSON(t, "--model", "cnn", "--steps", "0", "--init", newest)
	evaluated, _ := trainJSON(t, "--model", "cnn", "--steps", "0", "--checkpoint", folder)
	kit.Equal(t, []string{started.WeightsSHA256, evaluated.WeightsSHA256}, []string{resumed.WeightsSHA256, resumed.WeightsSHA256})
}
