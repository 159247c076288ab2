package testutil

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"sync"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/tensor"
)

// The rules of TestDevice on who owns which memory. They call the device directly, as scopes and queues do.

// A lane makes calls until one fails, and frees what is left when it ends.
type lane struct {
	ctx    context.Context
	device *customdevice.Fallback
	site   customdevice.Site
	held   []customdevice.Buffer // nil once freed
	err    error
}

// A ref is the place of a buffer in its lane.
type ref int

func onLane(ctx context.Context, d customdevice.Device, calls func(*lane)) error {
	ctx, step := customdevice.NewStep(ctx)
	defer step.End()
	l := &lane{ctx: ctx, site: step.NewLane()}
	if l.device, l.err = customdevice.NewFallback(d); l.err != nil {
		return l.err
	}
	l.site.Replicas = customdevice.Replicas(d)
	calls(l)
	for i := range l.held {
		l.free(ref(i))
	}
	l.wait()
	return l.err
}

func (l *lane) hold(b customdevice.Buffer) ref {
	l.site.Index++
	l.held = append(l.held, b)
	return ref(len(l.held) - 1)
}

func (l *lane) upload(t *tensor.Tensor) ref {
	var b customdevice.Buffer
	if l.err == nil {
		b, l.err = l.device.Upload(l.ctx, l.site, t)
	}
	return l.hold(b)
}

// execute runs an op with one result, and then overwrites the slices, as its caller may.
func (l *lane) execute(name string, attrs customdevice.Attrs, operands ...ref) ref {
	var buffers []customdevice.Buffer
	for _, operand := range operands {
		buffers = append(buffers, l.held[operand])
	}
	var op customdevice.Op
	var results []customdevice.Buffer
	if l.err == nil {
		op, l.err = newOp(name, attrs, l.site.Replicas, buffers...)
	}
	if l.err == nil {
		results, l.err = l.device.Execute(l.ctx, l.site, op, buffers)
	}
	if l.err != nil {
		return l.hold(nil)
	}
	for i, operand := range operands {
		if b := l.held[operand]; reflect.ValueOf(b).Comparable() && buffers[i] != b {
			l.err = fmt.Errorf("%s changed operand %d in its slice", name, i)
		}
	}
	defer clear(results)
	defer clear(buffers)
	return l.hold(results[0])
}

func (l *lane) download(r ref) (t *tensor.Tensor) {
	if l.err == nil {
		t, l.err = l.device.Download(l.ctx, l.site, l.held[r])
	}
	return t
}

func (l *lane) expect(r ref, want *tensor.Tensor, when string) {
	if got := l.download(r); l.err == nil && !got.Equal(want) {
		l.err = fmt.Errorf("%s, %s", when, cmp.Or(difference(got, want, 0), "the bits of a zero or a NaN differ"))
	}
}

func (l *lane) wait() { l.err = cmp.Or(l.err, l.device.Wait(l.ctx, l.site)) }

func (l *lane) free(r ref) {
	if l.held[r] != nil {
		l.device.Free(l.held[r])
		l.held[r] = nil
	}
}

// ramp returns the float32 vector step, 2*step, 3*step and so on.
func ramp(step float32) *tensor.Tensor {
	values := make([]float32, 1000)
	for i := range values {
		values[i] = float32(i+1) * step
	}
	t, _ := tensor.Wrap(values) // a vector always fits its values
	return t
}

func checkName(_ context.Context, d customdevice.Device) error {
	parsed, err := customdevice.ParseName(d.Name().String())
	if err == nil && parsed != d.Name() {
		return fmt.Errorf("%v reads back as %v; make it with customdevice.LocalName", d.Name(), parsed)
	}
	return err
}

func checkCopies(ctx context.Context, d customdevice.Device) error {
	for dtype := tensor.Bool; dtype <= tensor.Float64; dtype++ {
		for _, shape := range []tensor.Shape{{}, {0}, {2, 0, 3}, {1}, {3, 1, 2, 1, 5, 1}, {70_001}} {
			t, err := tensor.Zeros(dtype, shape...)
			if err != nil {
				return err
			}
			_, _ = rand.NewChaCha8([32]byte{}).Read(t.Bytes()) // it cannot fail
			for i := 0; dtype == tensor.Bool && i < t.Len(); i++ {
				t.Bytes()[i] &= 1
			}
			err = onLane(ctx, d, func(l *lane) { l.expect(l.upload(t.Clone()), t, fmt.Sprintf("of %v%v", dtype, shape)) })
			if err != nil && (dtype == tensor.Float32 || !refusesType(err)) {
				return err
			}
		}
	}
	return nil
}

func refusesType(err error) bool {
	call, ok := errors.AsType[*customdevice.CallError](err)
	return ok && call.Call == customdevice.MethodUpload.String() && errors.Is(err, tensor.Unimplemented)
}

func checkUploadCopies(ctx context.Context, d customdevice.Device) error {
	return onLane(ctx, d, func(l *lane) {
		t := ramp(1)
		x := l.upload(t)
		l.wait()
		clear(t.Bytes())
		l.expect(x, ramp(1), "after the tensor was overwritten")
	})
}

func checkDownloadCopies(ctx context.Context, d customdevice.Device) error {
	return onLane(ctx, d, func(l *lane) {
		x, y := l.upload(ramp(1)), l.upload(ramp(2))
		clear(l.download(x).Bytes())
		l.expect(x, ramp(1), "after a download was overwritten")
		first := l.download(x)
		l.free(x)
		if l.download(l.execute("Neg", nil, y)); l.err == nil && !first.Equal(ramp(1)) {
			l.err = errors.New("later calls changed a download")
		}
	})
}

// unknownOp is newer than any device.
const unknownOp = "testutil.Unknown"

var registerUnknownOp = sync.OnceValue(func() error {
	return customdevice.Register(customdevice.OpDef{
		Name: unknownOp, Doc: "a. TestDevice uses it as an op that no device knows.", Operands: 1,
		Shape: func(_ customdevice.Attrs, in []customdevice.Type) ([]customdevice.Type, error) { return in, nil },
		Kernel: func(_ context.Context, _ customdevice.Site, _ customdevice.Attrs, in, out []*tensor.Tensor) error {
			copy(out[0].Bytes(), in[0].Bytes())
			return nil
		},
	})
})

func checkDeclines(ctx context.Context, d customdevice.Device) error {
	return cmp.Or(registerUnknownOp(), onLane(ctx, d, func(l *lane) {
		l.expect(l.execute(unknownOp, nil, l.upload(ramp(1))), ramp(1), "in its result")
	}))
}

func checkArguments(ctx context.Context, d customdevice.Device) error {
	return onLane(ctx, d, func(l *lane) {
		attrs := customdevice.Attrs{"shape": []int{-1}}
		one := l.upload(ramp(1))
		sum := one
		for range 20 {
			sum = l.execute("Add", nil, l.execute("Reshape", attrs, sum), one)
		}
		if l.expect(sum, ramp(21), "in a chain of sums"); l.err == nil && attrs.String() != "shape=[-1]" {
			l.err = fmt.Errorf("the attributes shape=[-1] became %v", attrs)
		}
	})
}

func checkReferences(ctx context.Context, d customdevice.Device) error {
	// A device may be tempted to answer each of these with its operand.
	identities := []struct {
		name  string
		attrs customdevice.Attrs
	}{
		{"Alias", nil}, {"Reshape", customdevice.Attrs{"shape": []int{1000}}}, {"ReadVariable", customdevice.Attrs{"name": "v"}},
		{"Cast", customdevice.Attrs{"dtype": tensor.Float32}}, {"Concat", customdevice.Attrs{"axis": 0}}, {"Abs", nil},
	}
	return onLane(ctx, d, func(l *lane) {
		for _, op := range identities {
			for freed, which := range []string{"operand", "result"} {
				x := l.upload(ramp(1))
				pair := []ref{x, l.execute(op.name, op.attrs, x)}
				l.free(pair[freed])
				l.execute("Neg", nil, l.upload(ramp(7))) // takes any memory that has become free
				l.expect(pair[1-freed], ramp(1), fmt.Sprintf("after the %s of %s was freed", which, op.name))
				if l.err != nil {
					return
				}
			}
		}
	})
}
