package remote_test

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/device/remote"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
)

const asWorker = "as-worker"

// TestMain lets a test start this binary as a worker, which ends with its input.
func TestMain(m *testing.M) {
	if len(os.Args) < 3 || os.Args[1] != asWorker {
		goleak.VerifyTestMain(m)
		return
	}
	worker := kit.Must(remote.Listen(os.Args[2], cpu.Devices(2), patiently(nil)...))
	fmt.Println(worker.Address())
	kit.Must(io.Copy(io.Discard, os.Stdin))
}

type (
	device = customdevice.Device
	scope  = *ops.Scope
)

// patiently makes the timeout only a guard against hangs, for tests on the real clock.
func patiently(options []remote.Option) []remote.Option {
	return append([]remote.Option{remote.WithTimeout(5 * time.Minute)}, options...)
}

type process struct {
	address string
	cmd     *exec.Cmd
}

func start(t *testing.T, address string) *process {
	p := &process{cmd: exec.CommandContext(t.Context(), os.Args[0], asWorker, address)}
	kit.Must(p.cmd.StdinPipe())
	out := kit.Must(p.cmd.StdoutPipe())
	kit.OK(t, p.cmd.Start())
	t.Cleanup(p.kill)
	kit.Must(fmt.Fscanln(out, &p.address))
	return p
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill() // it may be dead already
	_ = p.cmd.Wait()
}

// processes returns a cluster of real workers.
func processes(t *testing.T, count int) (*remote.Cluster, []*process) {
	var all []*process
	var addresses []string
	for i := range count {
		all = append(all, start(t, kit.Loopback()))
		addresses = append(addresses, all[i].address)
	}
	return connect(t, addresses), all
}

// listen starts a worker in this process, where the test can see its devices.
func listen(t *testing.T, d device, options ...remote.Option) []string {
	worker := kit.Must(remote.Listen("", []device{d}, patiently(options)...))
	t.Cleanup(func() { kit.OK(t, worker.Close()) })
	return []string{worker.Address()}
}

func connect(t *testing.T, addresses []string, options ...remote.Option) *remote.Cluster {
	t.Helper()
	cluster, err := remote.Connect(t.Context(), remote.Jobs{"worker": addresses}, patiently(options)...)
	kit.OK(t, err)
	t.Cleanup(func() { kit.OK(t, cluster.Close()) })
	return cluster
}

func task(cluster *remote.Cluster, index int) device {
	return kit.Must(cluster.Device(fmt.Sprintf("/job:worker/task:%d/device:CPU:0", index)))
}

func keep(t *testing.T, d device, value any) (h ops.Handle) {
	t.Helper()
	kit.Run(t, d, func(s scope) { h = s.Keep(ops.Const(s, value)) })
	t.Cleanup(h.Release)
	return h
}
