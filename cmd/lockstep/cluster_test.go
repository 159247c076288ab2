//go:build unix

package main

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/internal/arithmetic"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

// command returns this binary as the command, behind any others.
func command(t *testing.T, before []string, args ...string) *exec.Cmd {
	all := slices.Concat(before, os.Args[:1], args)
	cmd := exec.CommandContext(t.Context(), all[0], all[1:]...)
	cmd.Env = append(os.Environ(), asCommand+"=1")
	return cmd
}

func startWorker(t *testing.T, before []string, args ...string) (address string, process *os.Process) {
	cmd := command(t, before, append([]string{"worker", "--json"}, args...)...)
	out := kit.Must(cmd.StdoutPipe())
	kit.OK(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // the end of the test kills it
	var row workerRow
	kit.OK(t, json.NewDecoder(out).Decode(&row))
	return row.Address, cmd.Process
}

func startWorkers(t *testing.T, count int) (addresses []string, processes []*os.Process) {
	for range count {
		address, process := startWorker(t, nil, "--listen", kit.Loopback())
		addresses, processes = append(addresses, address), append(processes, process)
	}
	return addresses, processes
}

// shortJob has two steps an epoch, the second short and uneven.
var shortJob = []string{"train", "--json", "--replicas", "4", "--batch", "1999", "--steps", "6", "--lr", "0.01"}

// patiently makes the workers' timeout only a guard against hangs.
var patiently = []string{"--worker-timeout", "5m"}

// silently is for a test that waits for a silent worker to be given up, and whose other workers have to be heard meanwhile.
var silently = []string{"--worker-timeout", "10s"}

func outcome(t *testing.T, out []byte) trainResult {
	t.Helper()
	var result trainResult
	if err := json.Unmarshal(out, &result); err != nil {
		t.Fatalf("%v in %q", err, out)
	}
	result.SamplesPerSecond, result.ResumedAtStep = 0, 0
	return result
}

func inOneProcess(t *testing.T, args ...string) trainResult {
	out, _, _ := lockstep(t, slices.Concat(shortJob, args)...)
	return outcome(t, []byte(out))
}

func TestWorkersGiveTheWeightsOfOneProcess(t *testing.T) {
	t.Setenv("LOCKSTEP_TOKEN", "secret")
	addresses, _ := startWorkers(t, 3)
	want := inOneProcess(t)
	for count, extra := range []string{"--shuffle", "--eager", "--trace=" + filepath.Join(t.TempDir(), "trace")} {
		out, log, _ := lockstep(t, slices.Concat(shortJob, patiently, []string{extra, "--workers", strings.Join(addresses[:count+1], ",")})...)
		kit.Equal(t, outcome(t, []byte(cmp.Or(out, log))), want)
	}
	t.Setenv("LOCKSTEP_TOKEN", "guess")
	if _, log, status := lockstep(t, append(shortJob, "--workers", addresses[0])...); status == 0 || !strings.Contains(log, "LOCKSTEP_TOKEN") {
		t.Errorf("the wrong token gave status %d and %q", status, log)
	}
}

// A striker is a log that does something in mid-run, once the first epoch has been reported.
type striker struct {
	strings.Builder
	strike func()
}

func (s *striker) Write(line []byte) (int, error) {
	if bytes.HasPrefix(line, []byte("epoch 1/")) {
		s.strike()
	}
	return s.Builder.Write(line)
}

func trainAndStrike(t *testing.T, strike func(), args ...string) (out []byte, log string) {
	var stdout bytes.Buffer
	stderr := &striker{strike: strike}
	run(t.Context(), slices.Concat(shortJob, patiently, args), &stdout, stderr)
	return stdout.Bytes(), stderr.String()
}

func TestALostWorkerChangesNoBit(t *testing.T) {
	t.Parallel()
	want := inOneProcess(t)
	for victim, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP} {
		addresses, processes := startWorkers(t, 3)
		args := []string{"--workers", strings.Join(addresses, ",")}
		if signal == syscall.SIGSTOP {
			args = append(args, silently...)
		}
		out, log := trainAndStrike(t, func() { kit.OK(t, processes[victim].Signal(signal)) }, args...)
		if !strings.Contains(log, "moved a replica") || !strings.Contains(log, addresses[victim]) {
			t.Errorf("after %v the log is %q", signal, log)
		}
		kit.Equal(t, outcome(t, out), want)
	}
}

func TestLosingTheLastWorkerIsAClearError(t *testing.T) {
	addresses, processes := startWorkers(t, 1)
	if out, log := trainAndStrike(t, func() { kit.OK(t, processes[0].Kill()) }, "--workers", addresses[0]); len(out) > 0 || !strings.Contains(log, "no worker is left") {
		t.Errorf("got %q and %q", out, log)
	}
}

func TestAWorkerRefusesAnOpenNetwork(t *testing.T) {
	t.Setenv("LOCKSTEP_TOKEN", "")
	certificate, key := kit.Certificate(t)
	for _, args := range [][]string{nil, {"--tls-cert", certificate, "--tls-key", key}} {
		if _, log, status := lockstep(t, append([]string{"worker", "--listen", "0.0.0.0:0"}, args...)...); status == 0 || !strings.Contains(log, "needs TLS, and either") {
			t.Errorf("got status %d and %q", status, log)
		}
	}
}

func TestAWorkerWithTLSNeedsACertificate(t *testing.T) {
	authority, _ := kit.Certificate(t)
	ended, cancel := context.WithCancel(t.Context()) // so that a worker which does start stops again
	cancel()
	var log strings.Builder
	if status := run(ended, []string{"worker", "--tls-ca", authority}, io.Discard, &log); status == 0 || !strings.Contains(log.String(), "--tls-cert") {
		t.Errorf("got status %d and %q", status, &log)
	}
}

func TestARankOfTheFirstReleaseIsRefusedAtOnce(t *testing.T) {
	transports := testutil.MemoryTransports(2)
	var peer sync.WaitGroup
	defer peer.Wait()
	peer.Go(func() {
		_ = collective.RunOver(t.Context(), transports[1:], func(ctx context.Context, c *collective.Comm) error { // it fails too
			_, err := collective.AllGather(ctx, c, nil, []int64{1}, collective.WithLabel("expand"))
			return err
		})
	})
	_, err := parallel.Join(t.Context(), transports[0], cpu.Devices(1))
	kit.Error(t, err, tensor.InvalidArgument, "one release")
}

func TestARankOfAnotherRevisionIsWarnedOf(t *testing.T) {
	own := fmt.Sprintf("avx2/r%d", arithmetic.Revision)
	for other, want := range map[string]string{"avx2": "avx2/r1+" + own, own: "avx2", strings.Replace(own, "avx2", "neon", 1): "avx2+neon"} {
		transports := testutil.MemoryTransports(2)
		var peer sync.WaitGroup
		peer.Go(func() {
			d := kit.Must(parallel.Join(t.Context(), transports[1], cpu.Devices(1)))
			kit.Must(collective.AllGather(t.Context(), parallel.Processes(d), nil, []byte(other+" ")))
			kit.Equal(t, d.Close(), nil)
		})
		var log strings.Builder
		d := kit.Must(parallel.Join(t.Context(), transports[0], cpu.Devices(1)))
		kit.Equal(t, kit.Must((&trainer{trainFlags: &trainFlags{kernels: "avx2"}, device: d, logger: loggerTo(&log)}).kernelsInUse(t.Context())), want)
		kit.Equal(t, strings.Contains(log.String(), "round differently"), other == "avx2")
		kit.OK(t, d.Close())
		peer.Wait()
	}
}

func onRanks(t *testing.T, launch kit.Launcher, ranks int, args ...string) (out []byte, log string, err error) {
	var stderr strings.Builder
	cmd := launch(t, ranks, slices.Concat(os.Args[:1], args)...)
	cmd.Env, cmd.Stderr = append(cmd.Env, asCommand+"=1"), &stderr
	out, err = cmd.Output()
	return out, stderr.String(), err
}

func TestRanksGiveTheWeightsOfOneProcessAndResumeOnAnotherCount(t *testing.T) {
	want := inOneProcess(t)
	for name, launch := range kit.MPIs {
		t.Run(name, func(t *testing.T) {
			if name == "MPICH" {
				kit.SkipIfShort(t) // our side is the same with either MPI
			}
			trained := func(ranks int, args ...string) (trainResult, string) {
				out, log, err := onRanks(t, launch, ranks, slices.Concat(shortJob, []string{"--mpi"}, args)...)
				if err != nil {
					t.Fatal(log)
				}
				return outcome(t, out), log
			}
			for _, ranks := range kit.Size([]int{1, 2, 4}, []int{2}) {
				got, log := trained(ranks)
				kit.Equal(t, got, want)
				kit.Equal(t, strings.Count(log, "epoch 1/"), 1)
			}
			folder, weights := t.TempDir(), filepath.Join(t.TempDir(), "weights")
			trained(2, "--checkpoint", folder, "--steps", "3")
			got, log := trained(3, "--checkpoint", folder, "--out", weights)
			kit.Equal(t, got, want)
			kit.Equal(t, strings.Count(log, "resumed after step 3"), 1)
			kit.Equal(t, fmt.Sprintf("%x", sha256.Sum256(kit.Must(os.ReadFile(weights)))), want.WeightsSHA256)
		})
	}
}

func TestOneRanksFailureIsTheJobsOneError(t *testing.T) {
	launch := kit.MPIs["Open MPI"]
	_, log, err := onRanks(t, launch, 1, "train", "--mpi", ":", "-np", "1", os.Args[0], "train", "--mpi", "--data", filepath.Join(t.TempDir(), "none"))
	if err == nil || strings.Count(log, "lockstep: ") != 1 || !strings.Contains(log, "lockstep: rank 1: --data") {
		t.Errorf("got %v and %q", err, log)
	}
}

func TestRanksWithOtherReplicaCountsAreRefused(t *testing.T) {
	_, log, err := onRanks(t, kit.MPIs["Open MPI"], 1, "train", "--mpi", "--replicas", "4", ":", "-np", "1", os.Args[0], "train", "--mpi", "--replicas", "6")
	if err == nil || !strings.Contains(log, "--replicas is 4 here, and the ranks have 5") {
		t.Errorf("got %v and %q", err, log)
	}
}

func TestRanksWithOtherSettingsAreRefused(t *testing.T) {
	_, log, err := onRanks(t, kit.MPIs["Open MPI"], 1, "train", "--mpi", ":", "-np", "1", os.Args[0], "train", "--mpi", "--momentum", "0.5")
	if err == nil || !strings.Contains(log, `--momentum is "0.9" in process 0, and "0.5" in process 1`) {
		t.Errorf("got %v and %q", err, log)
	}
}

func TestAClientWaitsForAWorkerOnlyIfAskedTo(t *testing.T) {
	address := kit.FreeAddress(t)
	for want, flags := range map[bool][]string{false: nil, true: {"--join-timeout", "200ms"}} {
		_, log, status := lockstep(t, slices.Concat(shortJob, flags, []string{"--workers", address})...)
		if status == 0 || strings.Contains(log, "after a wait of 200ms") != want {
			t.Errorf("with %v, got status %d and %q", flags, status, log)
		}
	}
}
