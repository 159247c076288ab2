// Package testkit holds what lockstep's own tests share.
package testkit

import (
	"bytes"
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/variable"
)

// M and its square.
var (
	M  = [][]float32{{1, 2}, {3, 4}}
	MM = [][]float32{{7, 10}, {15, 22}}
)

// LFSPointer is what a clone without Git LFS has in place of a large file.
const LFSPointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef\nsize 1000\n"

// Must returns a result that cannot fail unless the test itself is wrong.
func Must[T any](result T, err error) T {
	if err != nil {
		panic(err)
	}
	return result
}

// OK ends the test on an error.
func OK(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// CPU returns a device that fails the test if a buffer is left on it.
func CPU(t testing.TB, index int, options ...cpu.Option) *cpu.Device {
	d := cpu.New(index, options...)
	t.Cleanup(func() {
		if leaked := d.Memory().InUse; leaked != 0 {
			t.Errorf("%d bytes were left on %v", leaked, d.Name())
		}
	})
	return d
}

// Over returns a parallel device that is closed when the test ends.
func Over(t testing.TB, devices ...customdevice.Device) *parallel.Device {
	d := Must(parallel.New(devices))
	t.Cleanup(func() { OK(t, d.Close()) })
	return d
}

// Sharding is Over for a device that shards every variable that it can.
func Sharding(t testing.TB, devices ...customdevice.Device) *parallel.Device {
	d := Must(parallel.New(devices, parallel.WithSharding(0)))
	t.Cleanup(func() { OK(t, d.Close()) })
	return d
}

// Parallel is Over for n devices from CPU.
func Parallel(t testing.TB, n int) *parallel.Device {
	var devices []customdevice.Device
	for i := range n {
		devices = append(devices, CPU(t, i))
	}
	return Over(t, devices...)
}

// Async returns an async device that is closed when the test ends.
func Async(t testing.TB, d customdevice.Device, options ...customdevice.AsyncOption) *customdevice.Async {
	a := Must(customdevice.NewAsync(d, options...))
	t.Cleanup(func() { OK(t, a.Close()) })
	return a
}

// Variable returns a variable that is destroyed when the test ends.
func Variable(t testing.TB, d customdevice.Device, name string, initial any, options ...variable.Option) *variable.Variable {
	v := Must(variable.New(t.Context(), d, name, initial, options...))
	Destroy(t, v)
	return v
}

// Destroy has the variables destroyed when the test ends.
func Destroy(t testing.TB, variables ...*variable.Variable) {
	t.Cleanup(func() {
		for _, v := range variables {
			v.Destroy(t.Context())
		}
	})
}

// Before wraps d to call hook before each op of the given name. An error from hook fails the op.
func Before(d customdevice.Device, op string, hook func(context.Context) error) customdevice.Device {
	return customdevice.Intercept(d, func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
		if call.Name() == op {
			if err := hook(ctx); err != nil {
				return nil, err
			}
		}
		return next(ctx, call)
	})
}

// Failing wraps d to fail each op of the given name.
func Failing(d customdevice.Device, op string, err error) customdevice.Device {
	return Before(d, op, func(context.Context) error { return err })
}

// Block is a hook that lasts until the step is cancelled.
func Block(ctx context.Context) error {
	<-ctx.Done()
	return ctx.Err()
}

// CopyOnly is the least that a device can be.
type CopyOnly struct{ customdevice.Base }

// Name implements customdevice.Device.
func (*CopyOnly) Name() customdevice.Name { return customdevice.LocalName("COPY", 0) }

// Upload implements customdevice.Device.
func (*CopyOnly) Upload(_ context.Context, _ customdevice.Site, t *tensor.Tensor) (customdevice.Buffer, error) {
	return customdevice.Host{Tensor: t.Clone()}, nil
}

// Download implements customdevice.Device.
func (*CopyOnly) Download(_ context.Context, _ customdevice.Site, b customdevice.Buffer) (*tensor.Tensor, error) {
	return b.(customdevice.Host).Tensor.Clone(), nil
}

// Try runs a step whose body returns no error.
func Try(t testing.TB, d customdevice.Device, body func(*ops.Scope), options ...ops.Option) error {
	return ops.Run(t.Context(), d, func(s *ops.Scope) error { body(s); return nil }, options...)
}

// Run is Try for a step that must succeed.
func Run(t testing.TB, d customdevice.Device, body func(*ops.Scope), options ...ops.Option) {
	t.Helper()
	OK(t, Try(t, d, body, options...))
}

// Error checks that err is the target, and mentions each of the words.
func Error(t testing.TB, err, target error, words ...string) {
	t.Helper()
	if !errors.Is(err, target) {
		t.Errorf("got error %v, want %v", err, target)
		return
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("error %q does not mention %q", err, word)
		}
	}
}

// Refused checks that a step is InvalidArgument, and that the error mentions each of the words.
func Refused(t testing.TB, d customdevice.Device, body func(*ops.Scope), words ...string) {
	t.Helper()
	Error(t, Try(t, d, body), tensor.InvalidArgument, words...)
}

// Equal compares two values with go-cmp.
func Equal[T any](t testing.TB, got, want T, options ...cmp.Option) {
	t.Helper()
	if diff := cmp.Diff(want, got, options...); diff != "" {
		t.Errorf("(-want +got)\n%s", diff)
	}
}

// Is checks a handle's value, to float32 rounding.
func Is(t testing.TB, h ops.Handle, want any) {
	t.Helper()
	got, err := h.Read(t.Context())
	if err != nil {
		t.Error(err)
		return
	}
	Equal(t, got, Must(tensor.From(want)), testutil.TensorsWithin(1e-6, 1e-7))
}

// Parts checks a handle's value on each component.
func Parts[T any](t testing.TB, s *ops.Scope, h ops.Handle, want ...T) {
	t.Helper()
	parts := parallel.Unpack(s, h)
	if len(parts) != len(want) {
		t.Fatalf("got %d parts, want %d: %v", len(parts), len(want), h)
	}
	for i, part := range parts {
		Is(t, part, want[i])
	}
}

// Scalar is a float32 constant.
func Scalar(s *ops.Scope, value float32) ops.Handle { return ops.Const(s, value) }

// Safetensors returns a file of the tensors.
func Safetensors(tensors map[string]*tensor.Tensor) []byte {
	var header tensorfile.Header
	for name, t := range tensors {
		header.Entries = append(header.Entries, tensorfile.Entry{Name: name, DType: t.DType(), Shape: t.Shape()})
	}
	var file bytes.Buffer
	Must(0, tensorfile.WriteSafetensors(&file, header, false, func(e tensorfile.Entry, write func([]byte) error) error { return write(tensors[e.Name].Bytes()) }))
	return file.Bytes()
}
