package cpu

import (
	"context"
	"runtime"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/internal/compile"
	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/tensor"
)

// A union is CPU devices that work as one, so that each mirrored value is stored and computed once. A device runs graphs
// by itself as a union of one. It never changes.
type union struct {
	members  []*Device
	replicas compile.Members // each member's, among those of the graphs that it is given
	pool     *pool           // of what is mirrored
	threads  int             // or 0 for no limit
}

// hostMemory is that of every CPU device.
type hostMemory struct{}

// unite implements [driver.Shortcuts.Unite].
func unite(devices []customdevice.Device, replicas []int) driver.Union {
	u := &union{replicas: compile.MembersOf(replicas...)}
	var payers []*account
	for _, device := range devices {
		d := device.(*Device)
		u.members, payers, u.threads = append(u.members, d), append(payers, &d.account), u.threads+d.threads
	}
	if slices.ContainsFunc(u.members, func(d *Device) bool { return d.threads == 0 }) {
		u.threads = 0
	}
	u.pool = sharedPool(payers)
	return u
}

// begin returns the context for the union's kernels.
func (u *union) begin(ctx context.Context) (context.Context, error) {
	for _, d := range u.members {
		if d.closed.Load() {
			return nil, errClosed
		}
	}
	if u.threads > 0 {
		ctx = cores.WithLimit(ctx, u.threads)
	}
	return ctx, nil
}

// OnHost implements [driver.Union].
func (*union) OnHost() bool { return true }

// Upload implements [driver.Union].
func (u *union) Upload(ctx context.Context, t *tensor.Tensor) ([][]customdevice.Buffer, error) {
	if _, err := u.begin(ctx); err != nil {
		return nil, err
	}
	b, err := u.pool.hold(t)
	if err != nil {
		return nil, err
	}
	defer b.release()
	return u.handOut([]*block{b}, []customdevice.Type{customdevice.TypeOf(t)}), nil
}

// Adopt implements [driver.Union].
func (u *union) Adopt(ctx context.Context, b customdevice.Buffer) ([][]customdevice.Buffer, error) {
	c, err := u.members[0].open(ctx, b)
	if err != nil {
		return nil, err
	}
	defer runtime.KeepAlive(c.block)
	return u.Upload(ctx, c.tensor)
}

// Execute implements [driver.Union].
func (u *union) Execute(ctx context.Context, op *driver.Op, calls []driver.Call, complete bool) ([][]customdevice.Buffer, error) {
	defer runtime.KeepAlive(calls) // the operands keep their memory mapped
	if op.Name == customdevice.OpCall {
		return u.call(ctx, &op.Op, calls, complete)
	}
	if op.Record.Kernel == nil {
		return nil, customdevice.ErrDeclined
	}
	if putsRowsLater(op.Record, calls[0].Operands, op.Results) {
		return u.promiseRows(ctx, calls[0].Operands, op.Results[0])
	}
	ctx, err := u.begin(ctx)
	if err != nil {
		return nil, err
	}
	readers := calls[:1]
	if op.Record.Combines != nil {
		readers = calls
	}
	in, err := u.operandsOf(ctx, readers)
	if err != nil {
		return nil, err
	}
	var blocks []*block
	var out []*tensor.Tensor
	defer func() { releaseAll(blocks) }()
	for _, t := range op.Results {
		b, err := u.pool.take(t)
		if err != nil {
			return nil, err
		}
		blocks, out = append(blocks, b), append(out, b.tensor)
	}
	if op.Record.Combines != nil {
		_, err = ccl.Combine(ctx, ccl.Reduction(op.Record.Combines(ir.Attrs(op.Attrs))), out, in, false)
	} else {
		err = op.Record.Kernel(ctx, driver.KernelSite(calls[0].Site), ir.Attrs(op.Attrs), in, out)
	}
	if err != nil {
		return nil, err
	}
	return u.handOut(blocks, op.Results), nil
}

// operandsOf returns the first operand of each call, then the second of each, and so on.
func (u *union) operandsOf(ctx context.Context, calls []driver.Call) (tensors []*tensor.Tensor, _ error) {
	for i := range calls[0].Operands {
		for member, call := range calls {
			c, err := u.members[member].open(ctx, call.Operands[i])
			if err != nil {
				return nil, err
			}
			tensors = append(tensors, c.tensor)
		}
	}
	return tensors, nil
}

// handOut returns each member's references to the blocks.
func (u *union) handOut(blocks []*block, types []customdevice.Type) [][]customdevice.Buffer {
	results := make([][]customdevice.Buffer, len(u.members))
	for member, d := range u.members {
		for i, b := range blocks {
			results[member] = append(results[member], d.refer(contents{b, b.tensor}, types[i]))
		}
	}
	return results
}
