//go:build unix

package main

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
)

const asCommand = "LOCKSTEP_TEST_AS_COMMAND"

// init lets a test start this binary as the command.
func init() {
	if os.Getenv(asCommand) != "" {
		main()
	}
}

// A child is the command in a process of its own, training without end.
type child struct {
	*exec.Cmd
	log *bufio.Reader
}

// startUntil returns once the command has logged the end of some epochs. It logs one before it saves it, and gets no
// further ahead than a pipe holds.
func startUntil(t *testing.T, epochs int, args ...string) child {
	cmd := exec.CommandContext(t.Context(), os.Args[0], append([]string{"train", "--epochs", fmt.Sprint(maxEpochs)}, args...)...)
	cmd.Env = append(os.Environ(), asCommand+"=1")
	c := child{cmd, bufio.NewReader(kit.Must(cmd.StderrPipe()))}
	kit.OK(t, cmd.Start())
	for log := ""; strings.Count(log, "samples/s") < epochs; {
		line, err := c.log.ReadString('\n')
		log += line
		if err != nil {
			t.Fatalf("the command ended with %v and %q", cmd.Wait(), log)
		}
	}
	return c
}

// end sends a signal, and returns the rest of the log.
func (c child) end(t *testing.T, signal os.Signal) string {
	kit.OK(t, c.Process.Signal(signal))
	log := string(kit.Must(io.ReadAll(c.log)))
	if c.Wait() == nil {
		t.Errorf("the command succeeded after %v, with %q", signal, log)
	}
	return log
}

// sixImages returns the flags of a job whose epochs have two steps.
func sixImages(t *testing.T) []string {
	data := dataCopy(t, "", func(file []byte) []byte {
		header, count := 4+4*int(file[3]), int(binary.BigEndian.Uint32(file[4:]))
		binary.BigEndian.PutUint32(file[4:], 6)
		return file[:header+6*(len(file)-header)/count]
	})
	return []string{"--data", data, "--model", "cnn", "--batch", "3", "--replicas", "2", "--lr", "0.002"}
}

func newestStep(folder string) (step int) {
	for _, path := range kit.Must(filepath.Glob(filepath.Join(folder, "checkpoint-*"))) {
		kit.Must(fmt.Sscanf(filepath.Base(path), "checkpoint-%d", &step))
	}
	return step
}

func TestARunThatIsKilledAgainAndAgainEndsAsAnUnbrokenOne(t *testing.T) {
	folder := t.TempDir()
	args := slices.Concat(sixImages(t), []string{"--checkpoint", folder, "--checkpoint-every", "1"})
	for range 5 { // the signal comes while the command is saving, or at any point after
		before := newestStep(folder)
		startUntil(t, 2, args...).end(t, os.Kill)
		if newestStep(folder) <= before {
			t.Fatalf("nothing was saved after step %d", before)
		}
	}
	log := startUntil(t, 1, append(args, "--checkpoint-every", "3")...).end(t, os.Interrupt)
	if !strings.Contains(log, fmt.Sprintf("interrupted after step %d, which is saved", newestStep(folder))) {
		t.Errorf("an interrupt gave %q", log)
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

func TestASecondRunOnOneFolderIsRefusedUntilTheFirstIsKilled(t *testing.T) {
	folder := t.TempDir()
	args := slices.Concat(sixImages(t), []string{"--checkpoint", folder, "--checkpoint-every", "1000000"})
	first := startUntil(t, 1, args...)
	args = append(args, "--steps", "1")
	_, log, status := lockstep(t, append([]string{"train"}, args...)...)
	first.end(t, os.Kill)
	if status == 0 || strings.Count(log, "\n") != 1 || !strings.Contains(log, "another job") || !strings.Contains(log, folder) {
		t.Errorf("got status %d and %q", status, log)
	}
	trainJSON(t, args...)
	kit.Equal(t, len(kit.Must(os.ReadDir(folder))), 1)
}

func TestTheNewestCheckpointIsEvaluatedWhileARunSavesOthers(t *testing.T) {
	args := slices.Concat(sixImages(t), []string{"--checkpoint", t.TempDir()})
	defer startUntil(t, 2, args...).end(t, os.Kill)
	if evaluated, _ := trainJSON(t, append(args, "--steps", "0")...); evaluated.ResumedAtStep < 2 {
		t.Errorf("got %+v", evaluated)
	}
}
