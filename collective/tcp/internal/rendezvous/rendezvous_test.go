package rendezvous

import (
	"errors"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

const (
	byHand   = " LOCKSTEP_ADDRESS=a:1 LOCKSTEP_RANK=1 LOCKSTEP_SIZE=2 "
	torch    = " RANK=3 WORLD_SIZE=4 MASTER_ADDR=fd00::1 MASTER_PORT=29500 "
	torchrun = torch + " TORCHELASTIC_RUN_ID=run TORCHELASTIC_USE_AGENT_STORE=True TORCHELASTIC_RESTART_COUNT=2 LOCAL_WORLD_SIZE=2 "
	kubeflow = " PET_NODE_RANK=1 PET_NNODES=2 PET_NPROC_PER_NODE=auto PET_MASTER_ADDR=job-node-0-0.job PET_MASTER_PORT=29500 "
	srun     = " SLURM_JOB_ID=7 SLURM_STEP_ID=1 SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NUM_NODES=3 SLURM_STEP_NODELIST=n[08-10] "
)

func TestEachLauncherSaysWhereTheRanksMeet(t *testing.T) {
	step := func(address string) Place {
		return Place{Rank: 2, Size: 3, Address: address, Job: "7", Attempt: "step 1 after 0 restarts"}
	}
	underTorchrun := Place{Rank: 3, Size: 4, Address: "[fd00::1]:29500", Job: "run", AgentStore: true}
	for name, c := range map[string]struct {
		settings string
		want     Place
	}{
		"no launcher":    {"", Place{Size: 1}},
		"a batch script": {"SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0", Place{Size: 1}},
		"by hand":        {byHand + torchrun + "LOCKSTEP_JOB=mine", Place{Rank: 1, Size: 2, Address: "a:1", Job: "mine"}},
		"an indexed Job": {"JOB_COMPLETION_INDEX=2 LOCKSTEP_SIZE=4 LOCKSTEP_ADDRESS=train-0.train:1", Place{Rank: 2, Size: 4, Address: "train-0.train:1"}},

		"torchrun":                 {torchrun, underTorchrun},
		"torchrun under srun":      {srun + torchrun, underTorchrun},
		"torchrun under Kubeflow":  {kubeflow + torchrun, underTorchrun},
		"torchrun with an address": {torchrun + "LOCKSTEP_ADDRESS=a:1", Place{Rank: 3, Size: 4, Address: "a:1", Job: "run"}},
		"torchrun on one machine": {
			torchrun + "LOCAL_WORLD_SIZE=4 TORCHELASTIC_USE_AGENT_STORE=False", Place{Rank: 3, Size: 4, Address: "[fd00::1]:29500", Job: "run", OneMachine: true},
		},
		"torch's variables": {torch, Place{Rank: 3, Size: 4, Address: "[fd00::1]:29500"}},
		"Kubeflow":          {kubeflow + torch + "JOB_COMPLETION_INDEX=1", Place{Rank: 1, Size: 2, Address: "job-node-0-0.job:29500"}},

		"srun":                     {srun, step("n08:20708")},
		"srun with PMI":            {srun + "PMI_SIZE=3", step("n08:20708")},
		"srun with reserved ports": {srun + "SLURM_STEP_RESV_PORTS=12000-12003,12010", step("n08:12000")},
		"srun with a port":         {srun + "SLURM_STEP_RESV_PORTS=12000 MASTER_PORT=5", step("n08:5")},
		"srun with an address":     {srun + "SLURM_STEP_NODELIST=[ LOCKSTEP_ADDRESS=n08-ib:5", step("n08-ib:5")},
		"srun, requeued on one node": {
			srun + "SLURM_RESTART_COUNT=2 SLURM_STEP_NUM_NODES=1", Place{Rank: 2, Size: 3, Address: "n08:20708", Job: "7", Attempt: "step 1 after 2 restarts", OneMachine: true},
		},
	} {
		t.Run(name, func(t *testing.T) {
			kit.SetLauncher(t, c.settings)
			got, err := Find()
			if diff := cmp.Diff(c.want, got); diff != "" || err != nil {
				t.Error(err, diff)
			}
		})
	}
}

func TestHalfAnEnvironmentIsNoJobOfOneRank(t *testing.T) {
	for settings, want := range map[string]string{
		"LOCKSTEP_ADDRESS=a:1":                       "LOCKSTEP_RANK is not set",
		"LOCKSTEP_RANK=0 LOCKSTEP_SIZE=2":            "LOCKSTEP_ADDRESS is not set",
		"JOB_COMPLETION_INDEX=0":                     "LOCKSTEP_SIZE is not set",
		"RANK=1 MASTER_ADDR=a":                       "WORLD_SIZE is not set",
		torchrun + "LOCKSTEP_RANK=0 LOCKSTEP_SIZE=1": "LOCKSTEP_SIZE is 1, but",
		"PET_NNODES=2":                               "PET_NNODES says",
		"OMPI_COMM_WORLD_SIZE=2":                     "OMPI_COMM_WORLD_SIZE says",
		srun + "OMPI_COMM_WORLD_SIZE=6":              "OMPI_COMM_WORLD_SIZE says",
		srun + "SLURM_STEP_NODELIST=n[a-b],c":        "no list of hosts",
		byHand + "LOCKSTEP_RANK=-1":                  `LOCKSTEP_RANK is "-1"`,
		kubeflow + "PET_NNODES=1:4":                  `PET_NNODES is "1:4"`,
		torchrun + "MASTER_PORT=":                    "MASTER_PORT is not set",
	} {
		t.Run(want, func(t *testing.T) {
			kit.SetLauncher(t, settings)
			_, err := Find()
			if !errors.Is(err, tensor.InvalidArgument) || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v", err)
			}
		})
	}
}

func TestTheFirstHostOfASlurmList(t *testing.T) {
	for list, want := range map[string]string{
		"a": "a", "a,b[1-2]": "a", "n[007-010,012],b": "n007", "n[3,1]": "n3", "rack[1-2]n[08-11]-ib.example,login": "rack1n08-ib.example",
	} {
		if got, ok := firstHost(list); got != want || !ok {
			t.Errorf("%s begins with %s, not %s", list, want, got)
		}
	}
}
