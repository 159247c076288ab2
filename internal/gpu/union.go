package gpu

import (
	"context"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/compile"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/gpu/kernels"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/tensor"
)

// A union is the replicas of a parallel device that are all this device. They store and compute each mirrored value once,
// and if there are no others, they reduce on the GPU.
type union struct {
	device   *Device
	count    int
	replicas compile.Members
}

func (d *Device) unite(_ []customdevice.Device, replicas []int) driver.Union {
	return &union{d, len(replicas), compile.MembersOf(replicas...)}
}

// handOut returns each member's references to the arrays.
func (u *union) handOut(arrays []kernels.Array, types ...customdevice.Type) [][]customdevice.Buffer {
	results := make([][]customdevice.Buffer, u.count)
	for member := range results {
		results[member] = u.device.referToAll(arrays, types)
	}
	return results
}

// OnHost implements [driver.Union].
func (*union) OnHost() bool { return false }

// Upload implements [driver.Union]. It waits for the copy, since that is on none of the members' lanes.
func (u *union) Upload(_ context.Context, t *tensor.Tensor) ([][]customdevice.Buffer, error) {
	d, typ := u.device, customdevice.TypeOf(t)
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.calls.Done()
	l := &lane{device: d, checklist: &checklist{}, op: customdevice.MethodUpload.String()}
	uploaded, err := l.upload(t.Bytes())
	defer d.memory.release(uploaded)
	if waitErr := l.settle(); err == nil {
		err = waitErr
	}
	if err != nil {
		return nil, err
	}
	return u.handOut([]kernels.Array{arrayOf(uploaded, typ)}, typ), nil
}

// Adopt implements [driver.Union].
func (u *union) Adopt(_ context.Context, b customdevice.Buffer) ([][]customdevice.Buffer, error) {
	arrays, err := u.device.open(b)
	if err != nil {
		return nil, err
	}
	return u.handOut(arrays, b.Type()), nil
}

// Execute implements [driver.Union].
func (u *union) Execute(ctx context.Context, op *driver.Op, calls []driver.Call, complete bool) ([][]customdevice.Buffer, error) {
	d := u.device
	switch {
	case op.Name == customdevice.OpCall:
		return d.call(ctx, &op.Op, compile.Target{Members: u.replicas, Complete: complete}, calls)
	case op.Record.Combines != nil:
		return u.allReduce(ctx, op, calls)
	}
	first, err := d.Execute(ctx, *calls[0].Site, op.Op, calls[0].Operands)
	if err != nil {
		return nil, err
	}
	arrays, _ := d.open(first...) // they are the device's
	defer d.release(arrays)
	return u.handOut(arrays, op.Results...), nil
}

func (u *union) allReduce(ctx context.Context, op *driver.Op, calls []driver.Call) ([][]customdevice.Buffer, error) {
	d := u.device
	l, err := d.begin(ctx, calls[0].Site, op.Name)
	if err != nil {
		return nil, err
	}
	defer d.calls.Done()
	var operands []customdevice.Buffer
	for i := range op.Results {
		for _, call := range calls {
			operands = append(operands, call.Operands[i])
		}
	}
	terms, err := d.open(operands...)
	if err != nil {
		return nil, err
	}
	totals, err := d.allocate(op.Results...)
	if err != nil {
		return nil, err
	}
	defer d.release(totals)
	if err := l.issue(func(k *kernels.Launcher) { combine(k, op.Record.Combines(ir.Attrs(op.Attrs)), totals, terms) }); err != nil {
		return nil, err
	}
	return u.handOut(totals, op.Results...), nil
}
