package testutil

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/tensor"
)

// What the devices of this package share.

// A wrapper gives an intercepted device further methods.
type wrapper struct{ customdevice.Device }

// Unwrap returns the wrapped device.
func (w wrapper) Unwrap() customdevice.Device { return customdevice.Unwrap(w.Device) }

// instrument intercepts d above its fallback, so that each op is seen once and with its results, whoever runs it.
func instrument(d customdevice.Device, intercept customdevice.Interceptor) customdevice.Device {
	if whole, err := customdevice.NewFallback(d); err == nil { // otherwise the intercepted device says what is wrong
		d = whole
	}
	return customdevice.Intercept(d, intercept)
}

func free(ctx context.Context, next customdevice.Next, buffers ...customdevice.Buffer) {
	_, _ = next(ctx, customdevice.Call{Method: customdevice.MethodFree, Operands: buffers}) // Free cannot fail
}

func isForeign(b customdevice.Buffer) bool {
	_, foreign := b.(customdevice.Foreign)
	return foreign
}

// computes reports whether the call is an op that does more than move values between devices.
func computes(call customdevice.Call) bool {
	def, err := customdevice.LookupOp(call.Op.Name)
	return err == nil && !def.Foreign && def.Name != customdevice.OpUnpack && def.Name != customdevice.OpUnwrap
}

// inspectResults forwards a call, and fails it if inspect finds fault with the results.
func inspectResults(ctx context.Context, call customdevice.Call, next customdevice.Next, inspect func([]customdevice.Buffer) error) ([]customdevice.Buffer, error) {
	results, err := next(ctx, call)
	if err != nil {
		return nil, err
	}
	if err := inspect(results); err != nil {
		free(ctx, next, results...)
		return nil, err
	}
	return results, nil
}

// readReplicas returns the buffers' values, first by replica and then in order.
func readReplicas(ctx context.Context, d customdevice.Device, site customdevice.Site, buffers []customdevice.Buffer) ([][]*tensor.Tensor, error) {
	start, stop := customdevice.Span(d)
	values := make([][]*tensor.Tensor, stop-start)
	for _, b := range buffers {
		parts, err := readParts(ctx, d, site, b)
		if err != nil {
			return nil, err
		}
		for replica, part := range parts {
			values[replica] = append(values[replica], part)
		}
	}
	return values, nil
}

// readParts returns a buffer's value on each replica.
func readParts(ctx context.Context, d customdevice.Device, site customdevice.Site, b customdevice.Buffer) (parts []*tensor.Tensor, err error) {
	widths := driver.Widths(d)
	if widths == nil {
		t, err := d.Download(ctx, site, b)
		return []*tensor.Tensor{t}, err
	}
	op, err := newOp(customdevice.OpUnpack, driver.PackAttrs(d, customdevice.Type{}), customdevice.Replicas(d), b)
	if err != nil {
		return nil, err
	}
	components, err := d.Execute(ctx, site, op, []customdevice.Buffer{b})
	for _, component := range components {
		foreign, lane := component.(customdevice.Foreign), site.Step.NewLane()
		lane.Replicas = customdevice.Replicas(foreign.Device)
		values, readErr := readParts(ctx, foreign.Device, lane, foreign.Buffer)
		parts, err = append(parts, values...), cmp.Or(err, readErr, foreign.Device.Wait(ctx, lane))
		foreign.Device.Free(foreign.Buffer)
	}
	return parts, err
}

func newOp(name string, attrs customdevice.Attrs, replicas int, operands ...customdevice.Buffer) (customdevice.Op, error) {
	def, err := customdevice.LookupOp(name)
	if err != nil {
		return customdevice.Op{}, err
	}
	types := make([]customdevice.Type, len(operands))
	for i, operand := range operands {
		types[i] = operand.Type()
	}
	results, err := def.Infer(attrs, types, replicas)
	return customdevice.Op{Name: name, Attrs: attrs, Results: results}, err
}

// position formats an element's index along each axis.
func position(shape tensor.Shape, element int) string {
	index := make(tensor.Shape, len(shape))
	for axis, length := range slices.Backward(shape) {
		index[axis], element = element%length, element/length
	}
	return index.String()
}

// onReplica names one of d's replicas, if it has several.
func onReplica(d customdevice.Device, replica int) string {
	if customdevice.Replicas(d) == 1 {
		return ""
	}
	return fmt.Sprint(" on replica ", replica)
}
