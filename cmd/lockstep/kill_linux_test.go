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

// killWhileSaving starts a job on some ranks, and kills one once a further checkpoint has been saved and another begun.
func killWhileSaving(t *testing.T, ranks int, folder string, args []string) {
	cmd := kit.MPIs["Open MPI"](t, ranks, slices.Concat(os.Args[:1], args)...)
	cmd.Env = append(cmd.Env, asCommand+"=1")
	before := newestStep(folder)
	kit.OK(t, cmd.Start())
	kit.Eventually(t, "a save is under way", func() bool {
		return newestStep(folder) > before && len(kit.Must(filepath.Glob(filepath.Join(folder, ".*.lockstep-tmp")))) > 0
	})
	children := strings.Fields(string(kit.Must(os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", cmd.Process.Pid)))))
	kit.OK(t, syscall.Kill(kit.Must(strconv.Atoi(children[ranks%len(children)])), syscall.SIGKILL))
	kit.Equal(t, cmd.Wait() != nil, true)
}

func TestRanksThatAreKilledWhileSavingEndOnTheBitsOfOneProcess(t *testing.T) {
	kit.SkipIfShort(t)
	for _, kind := range []string{"--sparse=true", "--sparse=false"} {
		job, folder := append(clickJob(t), kind), t.TempDir()
		saving := slices.Concat([]string{"train", "--json", "--mpi", "--checkpoint", folder, "--checkpoint-every", "1"}, job)
		killWhileSaving(t, 4, folder, append(saving, "--steps", "1000000", "--shard"))
		killWhileSaving(t, 2, folder, append(saving, "--steps", "1000000", "--shard", "--background-save"))
		steps := fmt.Sprint(newestStep(folder) + 3)
		out, log, err := onRanks(t, kit.MPIs["Open MPI"], 3, append(saving, "--steps", steps, "--shard="+strings.TrimPrefix(kind, "--sparse="))...)
		if err != nil || !strings.Contains(log, "resumed after step") {
			t.Fatal(log)
		}
		kit.Equal(t, outcome(t, out), trained(t, job, "--steps", steps))
	}
}
