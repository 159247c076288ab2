package launcher_test

import (
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/lockstep/lockstep/internal/launcher"
	kit "github.com/lockstep/lockstep/internal/testkit"
)

func TestTheInnermostLauncherIsFound(t *testing.T) {
	for environment, want := range map[string]launcher.Launch{
		"":                                      {1, "", 0, 1},
		"WORLD_SIZE=1 LOCAL_RANK=0":             {1, "", 0, 1},
		"WORLD_SIZE=many PMI_SIZE=-2":           {1, "", 0, 1},
		"SLURM_NTASKS=4 SLURM_LOCALID=0":        {1, "", 0, 1},
		"WORLD_SIZE=2":                          {2, "WORLD_SIZE", 0, 1},
		"WORLD_SIZE=4 LOCAL_RANK=2":             {4, "WORLD_SIZE", 2, 3},
		"WORLD_SIZE=4 LOCAL_RANK=-1":            {4, "WORLD_SIZE", 0, 1},
		"WORLD_SIZE=1 SLURM_STEP_NUM_TASKS=4":   {4, "SLURM_STEP_NUM_TASKS", 0, 1},
		"PMI_SIZE=1 WORLD_SIZE=2 LOCAL_RANK=1":  {1, "PMI_SIZE", 0, 1},
		"PALS_LOCAL_SIZE=4 PALS_LOCAL_RANKID=3": {4, "PALS_LOCAL_SIZE", 3, 4},

		"OMPI_COMM_WORLD_SIZE=1 PMI_SIZE=4 SLURM_STEP_NUM_TASKS=4 SLURM_LOCALID=3":                          {1, "OMPI_COMM_WORLD_SIZE", 0, 1},
		"OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4 SLURM_LOCALID=0":  {8, "OMPI_COMM_WORLD_SIZE", 1, 4},
		"WORLD_SIZE=8 LOCAL_RANK=3 LOCAL_WORLD_SIZE=4 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0":               {8, "WORLD_SIZE", 3, 4},
		"PMI_SIZE=11 SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=3(x3),2":                      {11, "PMI_SIZE", 1, 3},
		"SLURM_STEP_NUM_TASKS=11 SLURM_LOCALID=0 SLURM_NODEID=3 SLURM_STEP_TASKS_PER_NODE=3(x3),2":          {11, "SLURM_STEP_NUM_TASKS", 0, 2},
		"SLURM_STEP_NUM_TASKS=11 SLURM_LOCALID=1 SLURM_NODEID=9 SLURM_STEP_TASKS_PER_NODE=3(x3),unreadable": {11, "SLURM_STEP_NUM_TASKS", 1, 2},
	} {
		t.Run(environment, func(t *testing.T) {
			kit.SetLauncher(t, environment)
			if diff := cmp.Diff(want, launcher.Detect()); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestProcessesPreferTheirOwnDevices(t *testing.T) {
	for devices, want := range map[int][][]int{
		0: {nil, nil},
		1: {{0}, {0}},
		2: {{0, 1}, {1, 0}, {0, 1}, {1, 0}},
		3: {{0, 2, 1}, {1, 2, 0}},
		4: {{0, 2, 1, 3}, {1, 3, 2, 0}},
		5: {{0, 1, 2, 3, 4}},
	} {
		for rank := range want {
			got := launcher.Launch{LocalRank: rank, LocalSize: len(want)}.Preference(devices)
			if diff := cmp.Diff(want[rank], got); diff != "" {
				t.Errorf("rank %d of %d, on %d devices: %s", rank, len(want), devices, diff)
			}
		}
	}
}
