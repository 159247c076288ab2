package customdevice

import (
	"context"
	"errors"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// transfer shares the value if it is on the device already, or on a wrapper of it.
func (f *Fallback) transfer(ctx context.Context, site Site, op Op, operands []Buffer) ([]Buffer, error) {
	from, ok := operands[0].(Foreign)
	if !ok || site.Step == nil {
		return nil, invalid.Argument("the op needs a step, and an operand on a device; upload one that is on the host")
	}
	for wraps(from.Device, f.device) {
		beneath, err := unwrapped(ctx, site, from)
		if errors.Is(err, ErrDeclined) {
			break
		}
		if err != nil {
			return nil, err
		}
		defer beneath.Device.Free(beneath.Buffer)
		from = beneath
	}
	op, operands = localize(f.device, op, []Buffer{from})
	results, err := f.device.Execute(ctx, site, op, operands)
	if op.Name == OpAlias && errors.Is(err, ErrDeclined) {
		return f.fallBack(ctx, site, op, operands, 0)
	}
	return results, err
}

func wraps(outer, inner Device) bool {
	beneath := Unwrap(outer)
	return beneath != nil && (beneath == inner || wraps(beneath, inner))
}

// localize turns the transfer of a value that is on d into an alias.
func localize(d Device, op Op, operands []Buffer) (Op, []Buffer) {
	if op.Name == OpTransfer && len(operands) == 1 {
		if foreign, ok := operands[0].(Foreign); ok && foreign.Device == d {
			return Op{Name: OpAlias, Results: op.Results}, []Buffer{foreign.Buffer}
		}
	}
	return op, operands
}

// visit makes calls to another device, on a lane of their own.
func visit(ctx context.Context, site Site, d Device, calls func(Site) error) error {
	lane := site.Step.NewLane()
	lane.Replicas, lane.Index, lane.Line = Replicas(d), site.Index, site.Line
	err := calls(lane)
	if waitErr := d.Wait(ctx, lane); err == nil {
		return waitErr
	}
	return err
}

func unwrapped(ctx context.Context, site Site, from Foreign) (Foreign, error) {
	var results []Buffer
	err := visit(ctx, site, from.Device, func(lane Site) (err error) {
		results, err = from.Device.Execute(ctx, lane, Op{Name: OpUnwrap, Results: []Type{from.Type()}}, []Buffer{from.Buffer})
		return err
	})
	if err != nil {
		freeAll(from.Device, results)
		return Foreign{}, err
	}
	return results[0].(Foreign), nil
}

// unwrapValue executes Unwrap, as a wrapper of f.device.
func (f *Fallback) unwrapValue(ctx context.Context, site Site, op Op, operands []Buffer) ([]Buffer, error) {
	results, err := f.Execute(f.unshared(ctx), site, Op{Name: OpAlias, Results: op.Results}, operands)
	if err != nil {
		return nil, err
	}
	if err := f.Wait(ctx, site); err != nil {
		f.Free(results[0])
		return nil, err
	}
	return []Buffer{Foreign{f.device, results[0]}}, nil
}

// copyThroughHost is the usual way between devices, so it does not count as a fallback.
func (f *Fallback) copyThroughHost(ctx context.Context, site Site, from Foreign) ([]Buffer, error) {
	source, err := NewFallback(from.Device)
	if err != nil {
		return nil, err
	}
	var t *tensor.Tensor
	err = visit(ctx, site, source, func(lane Site) (err error) {
		t, err = source.Download(ctx, lane, from.Buffer)
		return err
	})
	if err != nil {
		return nil, err
	}
	return f.uploadAll(ctx, site, []*tensor.Tensor{t})
}
