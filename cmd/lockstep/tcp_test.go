//go:build unix

package main

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
)

// A transcript is what a process has written so far.
type transcript struct {
	mu   sync.Mutex // guards text
	text strings.Builder
}

func (t *transcript) Write(data []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.Write(data)
}

func (t *transcript) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.String()
}

// A process runs in the background, until the end of the test at the latest.
type process struct {
	*exec.Cmd
	out, log transcript
	ended    chan struct{}
}

func background(t *testing.T, cmd *exec.Cmd, env ...string) *process {
	p := &process{Cmd: cmd, ended: make(chan struct{})}
	cmd.Env, cmd.Stdout, cmd.Stderr = append(cmd.Env, env...), &p.out, &p.log
	kit.OK(t, cmd.Start())
	go func() {
		_ = cmd.Wait() // the status says more
		close(p.ended)
	}()
	t.Cleanup(func() { <-p.ended })
	return p
}

func (p *process) status() int {
	<-p.ended
	return p.ProcessState.ExitCode()
}

// await returns once the process has logged some words.
func (p *process) await(t *testing.T, words string) {
	t.Helper()
	kit.Eventually(t, "the log has "+words, func() bool {
		select {
		case <-p.ended:
			t.Fatalf("it ended while the test waited for %q: %s", words, &p.log)
		default:
		}
		return strings.Contains(p.log.String(), words)
	})
}

func (p *process) result(t *testing.T) trainResult {
	t.Helper()
	if p.status() != 0 {
		t.Fatal(&p.log)
	}
	return outcome(t, []byte(p.out.String()))
}

// failsWith checks that the process fails with one error, which has the words.
func (p *process) failsWith(t *testing.T, words ...string) {
	t.Helper()
	status, log := p.status(), p.log.String()
	lacks := func(word string) bool { return !strings.Contains(log, word) }
	if status != 1 || strings.Count(log, "lockstep: ") != 1 || slices.ContainsFunc(words, lacks) {
		t.Errorf("got status %d and %q, want %q", status, log, words)
	}
}

// endQuietly checks that ranks end with the given status, and print nothing.
func endQuietly(t *testing.T, status int, ranks ...*process) {
	t.Helper()
	for _, p := range ranks {
		kit.Equal(t, []any{p.status(), p.out.String() + p.log.String()}, []any{status, ""})
	}
}

var (
	tcpJob  = slices.Concat(shortJob, []string{"--tcp", "--tcp-timeout", "5m"})
	endless = []string{"--steps", "1000000"}
)

func placed(address string, rank, size int) []string {
	return []string{"LOCKSTEP_ADDRESS=" + address, fmt.Sprint("LOCKSTEP_RANK=", rank), fmt.Sprint("LOCKSTEP_SIZE=", size)}
}

// byHand starts the ranks of tcpJob on loopback.
func byHand(t *testing.T, size int, args ...string) (ranks []*process) {
	address := kit.FreeAddress(t)
	for rank := range size {
		ranks = append(ranks, background(t, command(t, nil, slices.Concat(tcpJob, args)...), placed(address, rank, size)...))
	}
	return ranks
}

func TestRanksOverTCPGiveTheWeightsOfOneProcess(t *testing.T) {
	want := inOneProcess(t)
	for _, size := range kit.Size([]int{1, 2, 4}, []int{3}) {
		ranks := byHand(t, size, fmt.Sprint("--shard=", size == 4))
		kit.Equal(t, ranks[0].result(t), want)
		endQuietly(t, 0, ranks[1:]...)
	}
}

func TestAJobThatIsEndedComesBackOnAnotherNumberOfRanks(t *testing.T) {
	folder := t.TempDir()
	saving := []string{"--checkpoint", folder, "--checkpoint-every", "1"}

	ranks := byHand(t, 3, append(saving, endless...)...)
	ranks[0].await(t, "epoch 2/")
	kit.OK(t, ranks[2].Process.Kill())
	ranks[0].failsWith(t, "rank 2 is gone", "killed")
	endQuietly(t, 1, ranks[1])

	ranks = byHand(t, 2, append(saving, endless...)...)
	ranks[0].await(t, "epoch ")
	kit.OK(t, ranks[0].Process.Kill()) // which leaves its lock file
	ranks[1].failsWith(t, "rank 1: rank 0 is gone")

	ranks = byHand(t, 3, append(saving, endless...)...)
	ranks[0].await(t, "epoch ")
	kit.OK(t, ranks[2].Process.Signal(syscall.SIGTERM)) // a launcher signals the ranks one by one, in any order
	ranks[0].failsWith(t, "interrupted after step", "which is saved")
	endQuietly(t, 1, ranks[1:]...)

	steps := fmt.Sprint(newestStep(folder) + 2)
	kit.Equal(t, byHand(t, 4, append(saving, "--steps", steps)...)[0].result(t), inOneProcess(t, "--steps", steps))
}

func TestOneRanksFailureOverTCPIsTheJobsOneError(t *testing.T) {
	for want, args := range map[string][2][]string{
		"lockstep: rank 1: --data": {nil, {"--data", filepath.Join(t.TempDir(), "none")}},
		"lockstep: rank 1: --repl": {nil, {"--replicas", "1"}},
		"lockstep: --replicas is":  {{"--replicas", "1"}, {"--replicas", "1"}},
	} {
		address := kit.FreeAddress(t)
		first := background(t, command(t, nil, slices.Concat(tcpJob, args[0])...), placed(address, 0, 2)...)
		second := background(t, command(t, nil, slices.Concat(tcpJob, args[1])...), placed(address, 1, 2)...)
		first.failsWith(t, want)
		endQuietly(t, 1, second)
	}
}

func TestBadFlagsOfRanksAreRefused(t *testing.T) {
	authority, _ := kit.Certificate(t)
	for args, want := range map[string]string{
		"train --tcp --mpi":                           "given without --mpi",
		"train --tcp --workers a:1":                   "not come with --tcp",
		"train --join-timeout 1s":                     "given with --workers or --tcp",
		"train --tcp --tcp-timeout 0":                 "the timeout is 0s",
		"bench allreduce --tls-verify-clients":        "given with --tcp",
		"bench allreduce --mpi-native":                "given with --mpi",
		"bench allreduce --tcp --tls-ca " + authority: "needs a certificate",
	} {
		if _, log, status := lockstep(t, strings.Fields(args)...); status != 1 || !strings.Contains(log, want) {
			t.Errorf("%s gave status %d and %q", args, status, log)
		}
	}
}
