// Package launcher reads what mpirun, srun, torchrun and their like tell the processes that they start.
package launcher

import (
	"os"
	"strconv"
	"strings"
)

// SizeVariable gives the size of a job that is started by hand.
const SizeVariable = "LOCKSTEP_SIZE"

// A Launch is what a launcher has said about this process.
type Launch struct {
	Size     int    // processes that were started together; 1 without a launcher
	Variable string // that Size comes from; empty without a launcher

	LocalRank, LocalSize int // among those on this machine
}

// A convention names one launcher's variables.
type convention struct {
	size, localRank, localSize string
	mpi                        bool // it starts MPI jobs only
}

// conventions are in the order in which launchers nest, the innermost first: an inner one passes on the outer's variables.
var conventions = []convention{
	{"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE", true},
	{"MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE", true},
	{"PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", true},           // MPICH's and Intel's mpiexec, Flux, srun --mpi=pmi2
	{"WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", false},            // torchrun, and the launchers that follow it
	{"PALS_LOCAL_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE", false}, // Cray's mpiexec, which counts only this machine's
	{"JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK", "JSM_NAMESPACE_LOCAL_SIZE", false},
	{"SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", slurmTasks, false}, // SLURM_NTASKS is set in a batch script too, which is one process
	{size: "PET_NNODES"}, // Kubeflow, whose pods run one process each unless they run torchrun
	{size: SizeVariable},
}

// Detect reads the environment. An MPI launcher has the last word, since it starts a job of its own whatever it runs
// under. Any other that has started one process may itself be one of several.
func Detect() Launch {
	launch := Launch{Size: 1, LocalSize: 1}
	for i, c := range conventions {
		size := Number(c.size)
		if size > 1 || size == 1 && c.mpi {
			launch.Size, launch.Variable = size, c.size
			launch.findLocalRank(conventions[i:])
			break
		}
	}
	return launch
}

// findLocalRank takes it from the first convention that has one, as some launchers follow two.
func (l *Launch) findLocalRank(conventions []convention) {
	for _, c := range conventions {
		rank := Number(c.localRank)
		if rank >= 0 && rank < l.Size {
			l.LocalRank, l.LocalSize = rank, max(localSize(c.localSize), rank+1)
			return
		}
	}
}

// Number returns a variable's value, or -1 if that is no number.
func Number(variable string) int {
	n, err := strconv.Atoi(os.Getenv(variable))
	if err != nil {
		return -1
	}
	return n
}

// slurmTasks lists the tasks of each node, as in 2(x3),1 for 2, 2, 2 and 1.
const slurmTasks = "SLURM_STEP_TASKS_PER_NODE"

func localSize(variable string) int {
	if variable != slurmTasks {
		return Number(variable)
	}
	node := Number("SLURM_NODEID")
	for entry := range strings.SplitSeq(os.Getenv(slurmTasks), ",") {
		tasks, times, _ := strings.Cut(strings.TrimSuffix(entry, ")"), "(x")
		repeats, _ := strconv.Atoi(times) // absent is once
		node -= max(repeats, 1)
		if node < 0 {
			size, _ := strconv.Atoi(tasks) // 0 is unknown
			return size
		}
	}
	return 0
}

// Share returns the indices of this process's part of a machine's devices. That starts at its local rank, and overlaps no
// other process's if there are enough.
func (l Launch) Share(devices int) []int {
	own, _ := l.divide(devices)
	return own
}

// Preference orders the indices of a machine's devices for this process, with its [Launch.Share] first.
func (l Launch) Preference(devices int) []int {
	own, others := l.divide(devices)
	return append(own, others...)
}

func (l Launch) divide(devices int) (own, others []int) {
	for step := range devices {
		index := (l.LocalRank%devices + step) % devices
		if step == 0 || index%l.LocalSize == l.LocalRank {
			own = append(own, index)
		} else {
			others = append(others, index)
		}
	}
	return own, others
}
