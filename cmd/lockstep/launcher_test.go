//go:build unix

package main

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/tensorflow"
	kit "github.com/lockstep/lockstep/internal/testkit"
)

func TestProcessesThatWillNotJoinAreWarned(t *testing.T) {
	for size, warnings := range map[string]int{"1": 0, "2": 1} {
		t.Setenv("WORLD_SIZE", size)
		_, log := trainJSON(t, "--steps", "0")
		kit.Equal(t, []int{strings.Count(log, "pass --tcp"), strings.Count(log, "WORLD_SIZE="+size)}, []int{warnings, warnings})
		_, log, _ = lockstep(t, "devices")
		kit.Equal(t, strings.Contains(log, "launcher"), false)
	}
}

func TestProcessesThatCannotJoinAreRefused(t *testing.T) {
	kit.Program(t, "mpirun.openmpi")
	for _, args := range []string{"train --mpi --steps 1", "bench allreduce --mpi"} {
		cmd := command(t, nil, strings.Fields(args)...)
		cmd.Env = append(cmd.Env, "WORLD_SIZE=2", "LOCKSTEP_MPI=libmpi.so.40", "OMPI_MCA_btl=self", "OMPI_MCA_ess_singleton_isolated=1", "TMPDIR="+t.TempDir())
		out, err := cmd.CombinedOutput()
		if err == nil || !strings.HasPrefix(string(out), "lockstep: WORLD_SIZE says") || strings.Count(string(out), "\n") != 1 {
			t.Errorf("%s gave %v and %q", args, err, out)
		}
	}
}

func namesOf(t *testing.T, flags deviceFlags, count int) (names []string) {
	devices, _, err := flags.open(count, nil)
	kit.OK(t, err)
	for _, d := range devices {
		names = append(names, d.Name().Short())
	}
	kit.OK(t, closeAll(devices))
	return names
}

func TestARankTakesItsDeviceByLocalRank(t *testing.T) {
	flags := deviceFlags{plugin: samplePlugin(t)}
	t.Setenv("OMPI_COMM_WORLD_SIZE", "8")
	t.Setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "4")
	for rank := range 4 {
		t.Setenv("OMPI_COMM_WORLD_LOCAL_RANK", fmt.Sprint(rank))
		own, other := customdevice.LocalName("SAMPLE", rank%2).Short(), customdevice.LocalName("SAMPLE", 1-rank%2).Short()
		kit.Equal(t, namesOf(t, flags, 1), []string{own})
		kit.Equal(t, namesOf(t, flags, 3), []string{own, other})
	}
}

func TestARankTakesTensorFlowsGPUByLocalRank(t *testing.T) {
	const variable = "LOCKSTEP_TEST_PLUGGABLE"
	if os.Getenv(variable) == "" { // TensorFlow keeps a pluggable device for good, so it gets a process of its own
		tensorFlowCPUs(t, 1)
		cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), variable+"="+kit.SharedLibrary(t, "../../device/tensorflow/testdata/pluggable.c", "-std=c2x"))
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Errorf("%v:\n%s", err, out)
		}
		return
	}
	kit.OK(t, closeAll(kit.Must(tensorflow.Open(tensorflow.WithPluggableDevices(os.Getenv(variable))))))
	t.Setenv("WORLD_SIZE", "2")
	for _, rank := range []string{"0", "1"} {
		t.Setenv("LOCAL_RANK", rank)
		kit.Equal(t, namesOf(t, deviceFlags{kind: "tensorflow"}, 1), []string{"TF_GPU:" + rank})
	}
	onGPUs, _ := trainJSON(t, "--device", "tensorflow", "--replicas", "3", "--steps", "2")
	kit.Equal(t, onGPUs.Steps, 2)
}
