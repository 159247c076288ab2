package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
)

// slurmConf needs no authentication, since nothing outside the test's network can reach it.
const slurmConf = `ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
MailProg=/bin/true
StateSaveLocation=FOLDER
SlurmctldPidFile=FOLDER/slurmctld.pid
SlurmdPidFile=FOLDER/%n.pid
SlurmdSpoolDir=FOLDER/%n
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
ReturnToService=2
NodeName=node[1-2] CPUs=4
PartitionName=all Nodes=ALL Default=YES
`

func TestSlurmGivesTheWeightsOfOneProcess(t *testing.T) {
	kit.Program(t, "srun")
	c := newCluster(t, 2)
	folder := kit.Must(os.MkdirTemp("", "slurm")) //nolint:usetesting // the path of a socket must be short
	t.Cleanup(func() { kit.OK(t, os.RemoveAll(folder)) })
	c.write(t, "slurm.conf", strings.ReplaceAll(slurmConf, "FOLDER", folder))
	c.write(t, "cgroup.conf", "CgroupPlugin=cgroup/v1\n") // which, unlike v2, does nothing until it is used
	env := []string{"SLURM_CONF=" + c.path("slurm.conf"), "LOCKSTEP_TOKEN=", "TMPDIR=" + folder}
	c.start(t, 0, env, "slurmctld", "-D", "-i").await(t, "Running as primary controller")
	for machine := range 2 {
		kit.OK(t, os.Mkdir(filepath.Join(folder, fmt.Sprint("node", machine+1)), 0o700))
		c.start(t, machine, env, "sh", "-c", "slurmd -D & wait").await(t, "started on") // the shell reaps orphans, as init would
	}
	want := inOneProcess(t)

	for _, flags := range []string{"--mpi=none --ntasks 3", "--mpi=pmix --ntasks 2"} {
		srun := slices.Concat(strings.Fields("srun --nodes 1 "+flags), program(tcpJob))
		kit.Equal(t, c.start(t, 0, env, srun...).result(t), want)
	}

	script := kit.Must(filepath.Abs("../../examples/cluster/train.sbatch"))
	sbatch := c.start(t, 0, env, slices.Concat(strings.Fields("sbatch --wait --quiet --output out --error log"), []string{script}, tcpJob[1:])...)
	if sbatch.status() != 0 {
		log, _ := os.ReadFile(c.path("log")) // the job may not have started
		t.Fatal(&sbatch.log, string(log))
	}
	kit.Equal(t, outcome(t, kit.Must(os.ReadFile(c.path("out")))), want)
}

func TestTheDocsShowTheScriptThatIsRun(t *testing.T) {
	script := kit.Must(os.ReadFile("../../examples/cluster/train.sbatch"))
	kit.Equal(t, strings.Contains(string(kit.Must(os.ReadFile("../../docs/clusters.md"))), fmt.Sprintf("sh\n%s", script)), true)
}
