package rendezvous

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"regexp"
	"strconv"
	"strings"

	"github.com/lockstep/lockstep/internal/launcher"
)

// slurm has the ranks meet on the step's first node, which is where srun puts task 0.
func (e *environment) slurm() Place {
	job, step := e.number("SLURM_JOB_ID"), e.number("SLURM_STEP_ID")
	nodes := e.text("SLURM_STEP_NODELIST")
	host, ok := firstHost(nodes)
	if !ok && !isSet(addressVariable) {
		e.fail("SLURM_STEP_NODELIST is %q, which is no list of hosts; set %s to HOST:PORT on the node of task 0", nodes, addressVariable)
	}
	return Place{
		Rank: e.number("SLURM_PROCID"), Size: e.number("SLURM_STEP_NUM_TASKS"),
		Address:    net.JoinHostPort(host, slurmPort(job, step)),
		Job:        strconv.Itoa(job),
		Attempt:    fmt.Sprintf("step %d after %d restarts", step, max(launcher.Number("SLURM_RESTART_COUNT"), 0)),
		OneMachine: launcher.Number("SLURM_STEP_NUM_NODES") == 1,
	}
}

// slurmPort returns the port that the user has chosen, or that Slurm has reserved for the step. Failing those it derives
// one, which differs among the steps that are likely to share a node, and is below those that Linux hands out by itself.
func slurmPort(job, step int) string {
	const first, count, stride = 20_000, 10_000, 101
	reserved, _, _ := strings.Cut(os.Getenv("SLURM_STEP_RESV_PORTS"), "-")
	reserved, _, _ = strings.Cut(reserved, ",")
	derived := first + (job%count*stride+step%count)%count
	return cmp.Or(os.Getenv("MASTER_PORT"), reserved, strconv.Itoa(derived))
}

// hostRange matches a bracket in a list of hosts, and captures its first number.
var hostRange = regexp.MustCompile(`\[(\d+)[-,\d]*\]`)

// firstHost returns the first of a list such as rack[1-2]n[08-11,15],login.
func firstHost(list string) (host string, ok bool) {
	host, _, _ = strings.Cut(hostRange.ReplaceAllString(list, "$1"), ",")
	return host, host != "" && !strings.ContainsAny(host, "[]")
}
