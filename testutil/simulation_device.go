package testutil

import (
	"cmp"
	"context"
	"sync"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/spin"
)

// A simulatedDevice spends its rank's time for each op, once the device beneath has run it.
type simulatedDevice struct {
	wrapper
	spin.OptOut // the fake clock stands still while anyone spins
	rank        *Rank
	number      int // among the rank's
}

// Device wraps d so that each op takes the simulated time that the cluster's [Processor] gives it, including the ops
// inside a traced call. Wrap each component of a parallel device, and not the parallel device itself.
//
// The wrapper also keeps goroutines from spinning while they wait for d, which under a fake clock only wastes real
// time.
func (r *Rank) Device(d customdevice.Device) customdevice.Device {
	if whole, err := customdevice.NewFallback(d); err == nil { // so that an op which d declines takes its time too
		d = whole
	}
	s := &simulatedDevice{rank: r, number: int(r.devices.Add(1)) - 1}
	s.Device = customdevice.Intercept(d, s.intercept, customdevice.WithWholeCalls())
	return s
}

func (d *simulatedDevice) intercept(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
	if call.Method != customdevice.MethodExecute {
		return next(ctx, call)
	}
	if d.rank.faults != nil && !d.rank.recording.Load() {
		next = d.rank.faults.around(d, call, next)
	}
	if g := call.Op.Graph(); g != nil {
		timer := &nodeTimer{ctx: ctx, device: d, outer: call.Site.Timer}
		call.Site.Timer = timer
		return inspectResults(ctx, call, next, func([]customdevice.Buffer) error { return timer.finish(g) })
	}
	operands := make([]customdevice.Type, len(call.Operands))
	for i, b := range call.Operands {
		operands[i] = b.Type()
	}
	return inspectResults(ctx, call, next, func([]customdevice.Buffer) error { return d.spend(ctx, call.Op, operands) })
}

func (d *simulatedDevice) spend(ctx context.Context, op customdevice.Op, operands []customdevice.Type) (err error) {
	defer guard.Recover(&err) // OpTime is the user's, and a device does not expect its timer to panic
	duration := d.rank.transport.network.cluster.Processor.timeOf(op, operands)
	if duration == 0 {
		return nil
	}
	return d.rank.Compute(ctx, op.Name, duration)
}

// A nodeTimer holds up one call of a graph after each node, for that node's time.
type nodeTimer struct {
	ctx    context.Context // of the call
	device *simulatedDevice
	outer  customdevice.NodeTimer // nil unless another wrapper is timing the call too

	mu   sync.Mutex // guards the fields below; it is not held while time passes
	told bool
	err  error // the first
}

// Ran implements [customdevice.NodeTimer].
func (t *nodeTimer) Ran(g *customdevice.Graph, nodes ...int) {
	var err error
	for _, node := range nodes {
		if err == nil {
			err = t.spend(g, &g.Nodes()[node])
		}
	}
	if t.outer != nil {
		t.outer.Ran(g, nodes...)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.told = true
	t.err = cmp.Or(t.err, err)
}

func (t *nodeTimer) spend(g *customdevice.Graph, n *customdevice.Node) error {
	operands := make([]customdevice.Type, len(n.Operands))
	for i, v := range n.Operands {
		operands[i] = g.Type(v)
	}
	return t.device.spend(t.ctx, n.Op, operands)
}

// finish returns the first error. If the device has ignored the timer, the whole graph takes its time now.
func (t *nodeTimer) finish(g *customdevice.Graph) error {
	t.mu.Lock()
	told, err := t.told, t.err
	t.mu.Unlock()
	for i := 0; !told && err == nil && i < len(g.Nodes()); i++ {
		err = t.spend(g, &g.Nodes()[i])
	}
	return err
}
