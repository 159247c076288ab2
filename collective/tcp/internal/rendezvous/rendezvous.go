// Package rendezvous reads from a launcher's variables where its processes are to meet.
//
// It is apart from package launcher, which is in every program, since a program that imports net is not static.
package rendezvous

import (
	"cmp"
	"net"
	"os"
	"strconv"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/launcher"
)

// These say by hand what no launcher has said, and outrank what one has.
const (
	addressVariable = "LOCKSTEP_ADDRESS"
	rankVariable    = "LOCKSTEP_RANK"
	sizeVariable    = launcher.SizeVariable
	jobVariable     = "LOCKSTEP_JOB"
)

// A Place says where the processes of a job meet, and which of them this one is.
type Place struct {
	Rank, Size int
	Address    string // HOST:PORT at which rank 0 is to listen; a job of one rank may have none

	Job     string // empty if the launcher names none
	Attempt string // differs each time that the job is started; empty unless all processes are told the same

	AgentStore bool // Address is not rank 0's, but that of the key-value store in torchrun's agent
	OneMachine bool // the launcher says that all ranks are on this one
}

// Find reads the environment. Without a launcher, the job has one rank.
func Find() (Place, error) {
	var env environment
	p := env.innermost()
	if isSet(addressVariable) {
		p.Address, p.AgentStore, p.OneMachine = os.Getenv(addressVariable), false, false
	}
	p.Job = cmp.Or(os.Getenv(jobVariable), p.Job)
	return p, env.err
}

// An environment reads the variables that a launcher must have set, and keeps the first error.
type environment struct{ err error }

// innermost tries the launchers in the order in which they nest.
func (e *environment) innermost() Place {
	switch {
	case isSet(rankVariable):
		return e.checkNotAlone(e.byHand(rankVariable))
	case isSet("TORCHELASTIC_RUN_ID"):
		return e.torch()
	case isSet("PET_NODE_RANK"): // before RANK, since a PyTorchJob's WORLD_SIZE counts processes that only torchrun would start
		return e.kubeflow()
	case isSet("RANK") && isSet("WORLD_SIZE"):
		return e.torch()
	case isSet("SLURM_STEP_NUM_TASKS"):
		return e.checkSize(e.slurm())
	case isSet("JOB_COMPLETION_INDEX"): // a Kubernetes indexed Job tells its pods no more than that
		return e.byHand("JOB_COMPLETION_INDEX")
	case isSet(addressVariable) || isSet(sizeVariable):
		return e.byHand(rankVariable)
	case isSet("RANK") && isSet("MASTER_ADDR"): // and WORLD_SIZE is missing
		return e.torch()
	}
	return e.checkSize(Place{Size: 1})
}

func (e *environment) byHand(rank string) Place {
	p := Place{Rank: e.number(rank), Size: e.number(sizeVariable)}
	if p.Size > 1 {
		p.Address = e.text(addressVariable)
	}
	return p
}

// torch follows torchrun, and the launchers that set its variables. TORCHELASTIC_RESTART_COUNT is no attempt: each
// machine's agent counts by itself, and none counts a restart for a machine that has come.
func (e *environment) torch() Place {
	p := Place{Rank: e.number("RANK"), Size: e.number("WORLD_SIZE"), Job: os.Getenv("TORCHELASTIC_RUN_ID")}
	p.Address = e.address(p.Size, "MASTER_ADDR", "MASTER_PORT")
	p.AgentStore = os.Getenv("TORCHELASTIC_USE_AGENT_STORE") == "True"
	p.OneMachine = launcher.Number("LOCAL_WORLD_SIZE") == p.Size
	return p
}

func (e *environment) kubeflow() Place {
	p := Place{Rank: e.number("PET_NODE_RANK"), Size: e.number("PET_NNODES")}
	p.Address = e.address(p.Size, "PET_MASTER_ADDR", "PET_MASTER_PORT")
	return p
}

// checkSize refuses processes that a launcher such as mpirun has started, which says nothing of where they meet.
func (e *environment) checkSize(p Place) Place {
	launch := launcher.Detect()
	if launch.Size != p.Size {
		e.fail("%s says that a launcher started %d processes, but not where they meet; start them with torchrun or srun, or set %s, %s and %s",
			launch.Variable, launch.Size, addressVariable, rankVariable, sizeVariable)
	}
	return p
}

// checkNotAlone refuses a leftover size of 1, with which each of torchrun's processes would run the whole job.
func (e *environment) checkNotAlone(p Place) Place {
	if size := launcher.Number("WORLD_SIZE"); p.Size == 1 && size > 1 {
		e.fail("%s is 1, but WORLD_SIZE is %d; unset %s and %[1]s to follow the launcher", sizeVariable, size, rankVariable)
	}
	return p
}

func (e *environment) address(size int, host, port string) string {
	if size == 1 || isSet(addressVariable) {
		return ""
	}
	return net.JoinHostPort(e.text(host), e.text(port))
}

func (e *environment) text(variable string) string {
	if !isSet(variable) {
		e.fail("%s is not set, though other variables say that this process is one of a job's; set it too", variable)
	}
	return os.Getenv(variable)
}

func (e *environment) number(variable string) int {
	text := e.text(variable)
	n, err := strconv.Atoi(text)
	if err != nil || n < 0 {
		e.fail("%s is %q, but must be a number, 0 or more", variable, text)
	}
	return n
}

func (e *environment) fail(format string, args ...any) {
	if e.err == nil {
		e.err = invalid.Argument(format, args...)
	}
}

func isSet(variable string) bool { return os.Getenv(variable) != "" }
