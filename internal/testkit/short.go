package testkit

import (
	"context"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/tensor"
)

// CI runs each test whole once. It adds -short to the passes that repeat tests, such as that of the race detector,
// which is ten times slower.

// Size returns the extent of a sweep: all of it, or under -short a sample that takes the same paths.
func Size[T any](whole, short T) T {
	if testing.Short() {
		return short
	}
	return whole
}

// SkipIfShort skips a costly test that other tests stand in for when it comes to races and to other kernels.
func SkipIfShort(t testing.TB) {
	t.Helper()
	if testing.Short() {
		t.Skip("-short leaves this out")
	}
}

// Sampled returns d for the conformance suite. Under -short it stores only two types, and the suite skips the others.
func Sampled(d customdevice.Device) customdevice.Device {
	if !testing.Short() {
		return d
	}
	leftOut := func(b customdevice.Buffer) bool {
		host, ok := b.(customdevice.Host)
		return ok && host.Type().DType != tensor.Float32 && host.Type().DType != tensor.Int64
	}
	return customdevice.Intercept(d, func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
		if slices.ContainsFunc(call.Operands, leftOut) {
			refusal := tensor.Errorf(tensor.Unimplemented, "-short leaves this type out")
			return nil, &customdevice.CallError{Call: customdevice.MethodUpload.String(), Err: refusal}
		}
		return next(ctx, call)
	})
}
