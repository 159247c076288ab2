package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
)

var longToken = "LOCKSTEP_TOKEN=" + strings.Repeat("secret", 6)

// A cluster is a network of machines named node1 and up, on which this binary is the command lockstep.
type cluster struct {
	namespaces []string
	ip         func(format string, args ...any)
	folder     string // in which every program starts
}

func newCluster(t *testing.T, machines int) *cluster {
	kit.SkipIfShort(t) // the ranks on loopback take the same paths
	t.Parallel()
	c := &cluster{folder: t.TempDir()}
	c.namespaces, c.ip = network(t, machines)
	kit.OK(t, os.Symlink(kit.Must(os.Executable()), c.path("lockstep")))
	c.write(t, "hosts", "127.0.0.1 localhost\n")
	c.write(t, "resolv.conf", "nameserver 127.0.0.1\n") // where none listens
	for machine := range machines {
		c.name(t, machine, fmt.Sprint("node", machine+1))
	}
	return c
}

func (c *cluster) path(name string) string { return filepath.Join(c.folder, name) }

func (c *cluster) write(t *testing.T, name, text string) {
	kit.OK(t, os.WriteFile(c.path(name), []byte(text), 0o600))
}

// name makes a name resolve to a machine.
func (c *cluster) name(t *testing.T, machine int, name string) {
	hosts := kit.Must(os.OpenFile(c.path("hosts"), os.O_APPEND|os.O_WRONLY, 0))
	kit.Must(fmt.Fprintf(hosts, "10.0.0.%d %s\n", machine+1, name))
	kit.OK(t, hosts.Close())
}

// start runs a program on a machine. When it ends or is killed, so does all that it has started.
func (c *cluster) start(t *testing.T, machine int, env []string, args ...string) *process {
	const boot = `set -e
		mount --bind hosts /etc/hosts
		mount --bind resolv.conf /etc/resolv.conf
		mount -t tmpfs shm /dev/shm # where OpenMP names a file by the process's id, which is 1 on every machine
		hostname "$0"
		exec "$@"`
	before := strings.Fields("netns exec " + c.namespaces[machine] + " unshare --uts --pid --mount-proc --kill-child sh -c")
	cmd := exec.CommandContext(t.Context(), "ip", slices.Concat(before, []string{boot, fmt.Sprint("node", machine+1)}, args)...)
	cmd.Dir = c.folder
	cmd.Env = append(os.Environ(), asCommand+"=1", "PATH="+c.folder+":"+os.Getenv("PATH")+":/usr/sbin", "TMPDIR="+c.folder)
	return background(t, cmd, env...)
}

func program(args ...[]string) []string {
	return append([]string{"lockstep"}, slices.Concat(args...)...)
}

func TestCuttingTheLinkToARankOverTLSNamesIt(t *testing.T) {
	c := newCluster(t, 3)
	certificate, key := kit.Certificate(t, "node1")
	job := program(tcpJob, []string{"--checkpoint", "run", "--tcp-timeout", "10s", "--tls-verify-clients", "--tls-cert", certificate, "--tls-key", key, "--tls-ca", certificate})
	start := func(args ...string) (ranks []*process) {
		for rank := range 3 {
			ranks = append(ranks, c.start(t, rank, placed("node1:29400", rank, 3), slices.Concat(job, args)...))
		}
		return ranks
	}
	ranks := start(endless...)
	ranks[0].await(t, "epoch 2/")
	c.ip("-n %s link set port2 down", c.namespaces[0])
	ranks[0].failsWith(t, "rank 2 is gone: it has not answered for 10s")
	ranks[2].failsWith(t, "rank 0 is gone: it has not answered for 10s")
	endQuietly(t, 1, ranks[1])

	c.ip("-n %s link set port2 up", c.namespaces[0])
	steps := fmt.Sprint(newestStep(c.path("run")) + 2)
	kit.Equal(t, start("--steps", steps)[0].result(t), inOneProcess(t, "--steps", steps))
}

func TestRanksOnSeveralMachinesNeedAToken(t *testing.T) {
	newCluster(t, 1).start(t, 0, append(placed("node1:29400", 0, 2), "LOCKSTEP_TOKEN="), program(tcpJob)...).failsWith(t, "need TLS", "LOCKSTEP_TOKEN")
}

// Kubernetes itself is not run. The pods get the manifest's command and variables, and what Kubernetes would add to those.
func TestThePodsOfTheManifestJoinInAnyOrder(t *testing.T) {
	c := newCluster(t, 3)
	manifest := string(kit.Must(os.ReadFile("../../examples/cluster/job.yaml")))
	find := func(pattern string) string { return regexp.MustCompile(pattern).FindStringSubmatch(manifest)[1] }
	size := find(`LOCKSTEP_SIZE.*\s+value: "(.*)"`)
	kit.Equal(t, []string{size, find(`completions: (\d+)`), find(`parallelism: (\d+)`)}, []string{"3", size, size})
	env := []string{"LOCKSTEP_SIZE=" + size, "LOCKSTEP_ADDRESS=" + find(`LOCKSTEP_ADDRESS.*\s+value: "(.*)"`), "LOCKSTEP_JOB=uid", longToken}
	args := slices.Concat(strings.Split(find(`command: \[(.*)\]`), ", "), tcpJob[1:], []string{"--checkpoint", "run"})
	pods := make([]*process, 3)
	for _, index := range []int{2, 0, 1} {
		pods[index] = c.start(t, index, append(env, fmt.Sprint("JOB_COMPLETION_INDEX=", index)), args...)
	}
	want := inOneProcess(t) // meanwhile, the name of pod 0 does not resolve
	c.name(t, 0, find(`kind: Job\s+metadata:\s+name: (\w+)`)+"-0."+find(`subdomain: (\w+)`))
	kit.Equal(t, pods[0].result(t), want)
	endQuietly(t, 0, pods[1:]...)
}
