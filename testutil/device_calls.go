package testutil

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// checkCalls traces a function with work to fuse, a collective, and results that repeat or are its own operands.
func checkCalls(ctx context.Context, d customdevice.Device) error {
	body := func(s *ops.Scope, in []ops.Handle) []ops.Handle {
		x, w := in[0], in[1]
		y := ops.ReLU(s, ops.Add(s, ops.MatMul(s, x, w), ops.Const(s, []float32{1, -20, 3})))
		z := ops.MulAdd(s, y, ops.Neg(s, y), ops.Gather(s, w, 0, in[2]))
		return []ops.Handle{z, x, z, ops.Const(s, float32(2)), parallel.Sum(s, y)}
	}
	f := function.New("checked", body)
	check := func(d customdevice.Device, rows int, index float32) error {
		progressed(ctx)
		return ops.Run(ctx, d, func(s *ops.Scope) error {
			x := make([][2]float32, rows)
			for i := range x {
				x[i] = [2]float32{float32(i), 1}
			}
			in := []ops.Handle{parallel.Shard(s, x), ops.Const(s, [][]float32{{1, 2, 3}, {4, 5, -6}}), ops.Cast(s, ops.Const(s, index), tensor.Int32)}
			called := f.Call(s, in...)
			for i, eager := range body(s, []ops.Handle{in[0], in[1], ops.Fill(s, tensor.Int32, 1)}) {
				got, err := joined(s, called[i]).Read(ctx)
				want, wantErr := joined(s, eager).Read(ctx)
				if err := cmp.Or(err, wantErr); err != nil {
					return err
				}
				if diff := difference(got, want, 0); diff != "" {
					return fmt.Errorf("result %d, with %d rows, differs from that of the ops one by one: %s", i, rows, diff)
				}
				called[i].Release()
			}
			return nil
		})
	}
	all := func(d customdevice.Device) error {
		if err := check(d, 5, 2); refusesType(err) {
			return nil
		} else if !errors.Is(err, tensor.InvalidArgument) {
			return fmt.Errorf("an index out of range in the graph gave %s, and not InvalidArgument", fmt.Sprint(err))
		}
		return cmp.Or(check(d, 5, 1), check(d, 1, 1), check(d, 5, 1))
	}
	if err := cmp.Or(all(d), beside(d, []customdevice.Device{d}, func(pd *parallel.Device) error { return all(pd) })); err != nil {
		return err
	}
	if err := checkPieces(d, all); err != nil {
		return fmt.Errorf("with the graph cut at its collective: %w", err)
	}
	return nil
}

// checkPieces has the device get the pieces between collectives, alone and as two replicas.
func checkPieces(d customdevice.Device, check func(customdevice.Device) error) error {
	cutting := &borrowed{wrapper{customdevice.Intercept(d, func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
		if call.Op.Graph().HasCollective() {
			return nil, customdevice.ErrDeclined
		}
		return next(ctx, call)
	}, customdevice.WithWholeCalls())}}
	pd, err := parallel.New([]customdevice.Device{cutting, cutting})
	if err != nil {
		return err
	}
	defer pd.Close()
	return cmp.Or(check(cutting), check(pd))
}
