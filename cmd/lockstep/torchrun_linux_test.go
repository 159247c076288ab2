package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
)

func torchrun(t *testing.T, flags string, args ...[]string) []string {
	path := os.Getenv("LOCKSTEP_TEST_TORCHRUN")
	kit.Need(t, path != "", "the path of torchrun, as LOCKSTEP_TEST_TORCHRUN")
	return slices.Concat([]string{path, "--no-python"}, strings.Fields(flags), program(args...))
}

func childrenOf(pid int) (children []int) {
	for _, list := range kit.Must(filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", pid))) {
		text, _ := os.ReadFile(list) // a thread may have ended
		for field := range strings.FieldsSeq(string(text)) {
			children = append(children, kit.Must(strconv.Atoi(field)))
		}
	}
	return children
}

// ranksUnder returns the processes that torchrun has started on a machine of a cluster.
func ranksUnder(agent *process) []int { return childrenOf(childrenOf(agent.Process.Pid)[0]) }

// stopWithLauncher sends torchrun the signal that a scheduler would, and returns a step count a little past the checkpoint.
func stopWithLauncher(t *testing.T, c *cluster, agent *process) (steps string) {
	kit.OK(t, syscall.Kill(childrenOf(agent.Process.Pid)[0], syscall.SIGTERM))
	agent.status()
	if !strings.Contains(agent.log.String(), "which is saved") {
		t.Error(&agent.log)
	}
	return fmt.Sprint(newestStep(c.path("run")) + 2)
}

var savingInRun = []string{"--checkpoint", "run"}

func TestTorchrunRestartsAJobWhoseRankIsKilled(t *testing.T) {
	c := newCluster(t, 2)
	agent := c.start(t, 0, []string{"LOCKSTEP_TOKEN="}, torchrun(t, "--standalone --nproc-per-node 3 --max-restarts 1", tcpJob, savingInRun, endless)...)
	agent.await(t, "epoch 2/")
	kit.OK(t, syscall.Kill(ranksUnder(agent)[2], syscall.SIGKILL))
	agent.await(t, "resumed after step")
	resumed := newestStep(c.path("run"))
	kit.Eventually(t, "the job has gone on", func() bool { return newestStep(c.path("run")) > resumed })
	steps := stopWithLauncher(t, c, agent)

	// It comes back on two machines, where the first agent listens on the port that all are given.
	var agents []*process
	for machine := range 2 {
		flags := fmt.Sprint("--nnodes 2 --nproc-per-node 2 --master-addr node1 --master-port 29500 --node-rank ", machine)
		agents = append(agents, c.start(t, machine, []string{longToken}, torchrun(t, flags, tcpJob, savingInRun, []string{"--steps", steps})...))
	}
	kit.Equal(t, agents[0].result(t), inOneProcess(t, "--steps", steps))
	kit.Equal(t, agents[1].status(), 0)
}

func TestTorchrunBringsAJobBackOnMoreMachines(t *testing.T) {
	c := newCluster(t, 2)
	const elastic = "--nnodes 1:2 --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint node2:29400 --rdzv-id job --rdzv-conf last_call_timeout=1"
	job := torchrun(t, elastic, tcpJob, savingInRun, endless)
	env := []string{longToken, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"} // or the agents would disagree on MASTER_ADDR
	first := c.start(t, 1, env, job...)
	first.await(t, "epoch 2/")
	second := c.start(t, 0, env, job...) // its name sorts first, so it gets rank 0
	second.await(t, "resumed after step")
	second.await(t, "epoch ")
	steps := stopWithLauncher(t, c, second)
	_ = first.Process.Kill() // it may have ended with the job
	first.status()
	kit.Equal(t, byHand(t, 1, "--checkpoint", c.path("run"), "--steps", steps)[0].result(t), inOneProcess(t, "--steps", steps))
}
