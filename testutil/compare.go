package testutil

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/optest"
	"github.com/lockstep/lockstep/tensor"
)

// Compare wraps d to run each op on a plain reference device as well, and to fail, as Internal, the first whose
// results differ. The error names the op, the line, the element and both values.
//
// The reference gets d's operands every time, so rounding does not build up from op to op. Two floats agree if they
// differ by at most the tolerance times the largest finite magnitude in their tensor; other types must be equal.
// Collectives run only on d. Closing the result closes both devices.
func Compare(d, reference customdevice.Device, tolerance float64) customdevice.Device {
	c := &comparer{device: d, tolerance: tolerance}
	c.reference, c.err = customdevice.NewFallback(reference)
	if c.err == nil && driver.Widths(reference) != nil {
		c.err = invalid.Argument("the reference is a parallel device; give a plain one, which checks each replica in turn")
	}
	c.Device = instrument(d, func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
		if !computes(call) {
			return next(ctx, call)
		}
		return inspectResults(ctx, call, next, func(results []customdevice.Buffer) error { return c.check(ctx, call, results) })
	})
	return c
}

type comparer struct {
	wrapper
	device    customdevice.Device
	reference *customdevice.Fallback
	tolerance float64
	err       error
}

func (c *comparer) Close() error {
	if c.reference == nil {
		return c.Device.Close()
	}
	return errors.Join(c.Device.Close(), c.reference.Close())
}

func (c *comparer) check(ctx context.Context, call customdevice.Call, results []customdevice.Buffer) error {
	if def, _ := customdevice.LookupOp(call.Op.Name); def.Collective || c.err != nil { // computes has found it
		return c.err
	}
	values, err := readReplicas(ctx, c.device, call.Site, slices.Concat(results, call.Operands))
	if err != nil {
		return err
	}
	first, _ := customdevice.Span(c.device)
	for replica, tensors := range values {
		replica += first
		got, operands := tensors[:len(results)], tensors[len(results):]
		want, err := c.onReference(ctx, call, replica, operands)
		if err != nil {
			return fmt.Errorf("on the reference device: %w", err)
		}
		for i := range got {
			if diff := difference(got[i], want[i], c.tolerance); diff != "" {
				return tensor.Errorf(tensor.Internal, "result %d%s differs from that of %v: %s; the operands are %v",
					i, onReplica(c.device, replica), c.reference.Name().Short(), diff, operands)
			}
		}
	}
	return nil
}

func (c *comparer) onReference(ctx context.Context, call customdevice.Call, replica int, operands []*tensor.Tensor) (_ []*tensor.Tensor, err error) {
	site, op := call.Site, call.Op.Part(replica, replica+1)
	site.Lane, site.Replica = site.Step.NewLane().Lane, site.Replica+replica
	var buffers []customdevice.Buffer
	defer func() {
		for _, b := range buffers {
			c.reference.Free(b)
		}
		waitErr := c.reference.Wait(ctx, site)
		if err == nil {
			err = waitErr
		}
	}()
	for _, t := range operands {
		b, err := c.reference.Upload(ctx, site, t)
		if err != nil {
			return nil, err
		}
		buffers = append(buffers, b)
	}
	results, err := c.reference.Execute(ctx, site, op, buffers)
	buffers = append(buffers, results...)
	if err != nil {
		return nil, err
	}
	values, err := readReplicas(ctx, c.reference, site, results)
	if err != nil {
		return nil, err
	}
	return values[0], nil
}

// difference describes the first element in which two tensors differ, or is "" if they agree.
func difference(got, want *tensor.Tensor, tolerance float64) string {
	if !customdevice.TypeOf(got).Fits(customdevice.TypeOf(want)) {
		return fmt.Sprintf("it is %v, not %v", customdevice.TypeOf(got), customdevice.TypeOf(want))
	}
	a, b := optest.From(got), optest.From(want)
	margin := 0.0
	for i := range b.Elements {
		if x := math.Abs(b.Float(i)); x <= math.MaxFloat64 {
			margin = max(margin, tolerance*x)
		}
	}
	return firstDifference(a, b, func(x, y float64) bool { return math.Abs(x-y) <= margin })
}

// firstDifference asks near only about finite floats that differ in their bits.
func firstDifference(got, want optest.Array, near func(got, want float64) bool) string {
	for i := range want.Elements {
		x, y := got.Float(i), want.Float(i)
		switch {
		case got.Elements[i] == want.Elements[i]:
		case want.DType.IsFloat() && (math.IsNaN(x) && math.IsNaN(y) || !math.IsInf(x, 0) && !math.IsInf(y, 0) && near(x, y)):
		default:
			return fmt.Sprintf("element %s is %v, not %v", position(want.Shape, i), got.Value(i), want.Value(i))
		}
	}
	return ""
}
