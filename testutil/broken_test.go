package testutil_test

import (
	"cmp"
	"context"
	"math"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

// spoil returns a CPU device whose calls of one name go wrong.
func spoil(name string, fault customdevice.Interceptor) func() device {
	return func() device { return testutil.Inject(leaf(), testutil.AtEvery(name), fault) }
}

// patch returns a CPU device that changes each element of an op's results of one type.
func patch[T tensor.Element](name string, change func(T) T) func() device {
	return spoil(name, func(ctx context.Context, c call, next next) (buffers, error) {
		results, err := next(ctx, c)
		if err != nil {
			return nil, err
		}
		host := kit.Must(next(ctx, call{Method: customdevice.MethodDownload, Site: c.Site, Operands: results}))
		kit.Must(next(ctx, call{Method: customdevice.MethodFree, Operands: results}))
		values, _ := tensor.View[T](host[0].(customdevice.Host).Tensor)
		for i, x := range values {
			values[i] = change(x)
		}
		return next(ctx, call{Method: customdevice.MethodUpload, Site: c.Site, Operands: host})
	})
}

// sloppy keeps its buffers on the host, and has hooks in place of its methods.
type sloppy struct {
	kit.CopyOnly
	name             string
	upload, download func(*tensor.Tensor) *tensor.Tensor
	execute          func(customdevice.Op, buffers) (buffers, error)
	free             func(*tensor.Tensor)
	close            func() error
}

func (d *sloppy) Name() customdevice.Name { return customdevice.LocalName(cmp.Or(d.name, "SLOPPY"), 0) }

func (d *sloppy) Upload(ctx context.Context, site customdevice.Site, t *tensor.Tensor) (customdevice.Buffer, error) {
	if d.upload == nil {
		return d.CopyOnly.Upload(ctx, site, t)
	}
	return customdevice.Host{Tensor: d.upload(t)}, nil
}

func (d *sloppy) Download(ctx context.Context, site customdevice.Site, b customdevice.Buffer) (*tensor.Tensor, error) {
	if d.download == nil {
		return d.CopyOnly.Download(ctx, site, b)
	}
	return d.download(b.(customdevice.Host).Tensor), nil
}

func (d *sloppy) Execute(_ context.Context, _ customdevice.Site, op customdevice.Op, operands buffers) (buffers, error) {
	if d.execute == nil {
		return nil, customdevice.ErrDeclined
	}
	return d.execute(op, operands)
}

func (d *sloppy) Free(b customdevice.Buffer) {
	if d.free != nil {
		d.free(b.(customdevice.Host).Tensor)
	}
}

func (d *sloppy) Close() error {
	if d.close == nil {
		return nil
	}
	return d.close()
}

func like(d sloppy) func() device { return func() device { return new(d) } }

func only(name string, execute func(buffers) buffers) func(customdevice.Op, buffers) (buffers, error) {
	return func(op customdevice.Op, operands buffers) (buffers, error) {
		if op.Name != name {
			return nil, customdevice.ErrDeclined
		}
		return execute(operands), nil
	}
}

func shared(t *tensor.Tensor) *tensor.Tensor { return t }

type brokenDevice struct {
	name, rule string
	open       func() device
}

func brokenCopies() []brokenDevice {
	return []brokenDevice{
		{"has spaces in its name", "ParseName", like(sloppy{name: "MY DEVICE"})},
		{"corrupts downloads", "bits that were uploaded", spoil("Download", testutil.FlipBit(3))},
		{"refuses float32", "bits that were uploaded", spoil("Upload", testutil.Fail(tensor.Unimplemented))},
		{"keeps what is uploaded", "must not read its tensor", like(sloppy{upload: shared})},
		{"hands out its own memory", "belongs to the caller", like(sloppy{download: shared})},
		{"fails unknown ops", "must return ErrDeclined", spoil("testutil.Unknown", testutil.Fail(tensor.Unimplemented))},
		{"edits attributes", "must not change its op", spoil("Reshape", func(ctx context.Context, c call, next next) (buffers, error) {
			c.Op.Attrs["shape"] = []int(c.Op.Results[0].Shape())
			return next(ctx, c)
		})},
		{"reorders operands in place", "in its slice", spoil("Add", func(ctx context.Context, c call, next next) (buffers, error) {
			slices.Reverse(c.Operands)
			return next(ctx, c)
		})},
		{"frees a view's memory", "new reference", like(sloppy{
			execute: only("Reshape", func(in buffers) buffers { return buffers{in[0]} }), free: func(t *tensor.Tensor) { clear(t.Bytes()) },
		})},
		{"leaks a temporary", "never freed", spoil("Neg", func(ctx context.Context, c call, next next) (buffers, error) {
			kit.Must(next(ctx, c))
			return next(ctx, c)
		})},
		{"frees twice", "freed twice", func() device {
			return customdevice.Intercept(leaf(), func(ctx context.Context, c call, next next) (buffers, error) {
				if c.Method == customdevice.MethodFree {
					kit.Must(next(ctx, c))
				}
				return next(ctx, c)
			})
		}},
	}
}

func brokenArithmetic() []brokenDevice {
	return []brokenDevice{
		{"loses NaN", "in Maximum(float32", patch("Maximum", func(x float32) float32 { return map[bool]float32{true: x}[x >= 0 || x < 0] })},
		{"clamps infinities", "in Exp(float32", patch("Exp", func(x float32) float32 { return min(x, math.MaxFloat32) })},
		{"computes float64 in float32", "in Sqrt(float64", patch("Sqrt", func(x float64) float64 { return float64(float32(x)) })},
		{"computes int64 in float64", "in Sub(int64", patch("Sub", func(x int64) int64 { return int64(float64(x)) })},
		{"multiplies in half precision", "in MatMul{", patch("MatMul", func(x float32) float32 { return tensor.NewF16(x).Float32() })},
		{"drops the sign of zero", "is 0, not -0", patch("Transpose", func(x float64) float64 { return x + 0*math.Abs(math.Copysign(1, x)) })},
		{"cannot take nothing", "Sum{axes=[]}(int8[0,2,3])", spoil("Sum", func(ctx context.Context, c call, next next) (buffers, error) {
			_ = 1 / c.Operands[0].Type().Len(1)
			return next(ctx, c)
		})},
		{"works in place", "afterwards, operand 0", like(sloppy{execute: only("Not", func(in buffers) buffers {
			t := in[0].(customdevice.Host).Tensor
			for i := range t.Bytes() {
				t.Bytes()[i] ^= 1
			}
			return buffers{in[0]}
		})})},
		{"ignores bad indices", "an index past the end gave no error", spoil("Gather", func(ctx context.Context, c call, next next) (buffers, error) {
			if results, err := next(ctx, c); err == nil {
				return results, nil
			}
			return next(ctx, call{Method: customdevice.MethodUpload, Site: c.Site, Operands: buffers{customdevice.Host{Tensor: tensor.Scalar[float32](0)}}})
		})},
		{"keeps collectives to itself", "every collective", spoil("AllReduce", func(ctx context.Context, c call, next next) (buffers, error) {
			c.Site.Group, c.Site.Replica = nil, 0
			return next(ctx, c)
		})},
	}
}

// slowCards take time for each op, since their arithmetic takes none in a bubble.
func slowCards(f flaw) func() device {
	return (&interconnect{op: "AllReduce", flaw: f, latency: time.Millisecond}).open
}

func brokenConcurrency(end <-chan struct{}) []brokenDevice {
	return []brokenDevice{
		{"serves one lane at a time", "no lane may hold up another", func() device {
			turn := make(chan bool, 1)
			return spoil("AllReduce", func(ctx context.Context, c call, next next) (buffers, error) {
				turn <- true
				defer func() { <-turn }()
				return next(ctx, c)
			})()
		}},
		{"runs its own collectives unasked", "only if Site.AgreeOnNative", func() device {
			return (&kit.Fabric{Unasked: true}).Attach(leaf(), "fabric")
		}},
		{"reads its peers' operands early", "with replica 1 of 3 late: result 0 on replica 0 is wrong: element [0,0]", slowCards(readsPeersEarly)},
		{"reuses an operand that a peer has yet to read", "keep them until all have read them", slowCards(reusesOperandsEarly)},
		{"uses a result that a peer has yet to write", "late: as the next op read it, result 0", slowCards(usesResultsEarly)},
		{"loses the results of a piece", "cut at its collective", func() device {
			return customdevice.Intercept(cpu.New(0), func(ctx context.Context, c call, next next) (buffers, error) {
				results, err := next(ctx, c)
				if c.Op.Graph() != nil && !c.Op.Graph().HasCollective() && err == nil {
					return results[1:], nil
				}
				return results, err
			}, customdevice.WithWholeCalls())
		}},
		{"ignores its context", "must end when its context does", spoil("AllReduce", func(ctx context.Context, c call, next next) (buffers, error) {
			deaf, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Hour)
			defer cancel()
			return next(deaf, c)
		})},
		{"has one staging buffer", "safe at once", func() device {
			var staged atomic.Pointer[tensor.Tensor]
			return &sloppy{upload: func(t *tensor.Tensor) *tensor.Tensor {
				if staged.Store(t); t.Len() != 1000 {
					return t.Clone()
				}
				time.Sleep(time.Millisecond)
				return staged.Load().Clone()
			}}
		}},
		{"cannot be closed twice", "close of closed channel", func() device {
			done := make(chan bool)
			return &sloppy{close: func() error { close(done); return nil }}
		}},
		{"leaves a goroutine", "must end the device's goroutines", func() device {
			go func() { <-end }()
			return leaf()
		}},
		{"does not open", "open must return a device", func() device { return nil }},
	}
}

func TestTheSuiteCatchesBrokenDevicesAndNamesTheRule(t *testing.T) {
	kit.SkipIfShort(t)
	for i, broken := range slices.Concat(brokenCopies(), brokenArithmetic(), brokenConcurrency(nil)) {
		t.Run(broken.name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				end := make(chan struct{})
				err := testDevice(t, slices.Concat(brokenCopies(), brokenArithmetic(), brokenConcurrency(end))[i].open)
				if err == nil || !strings.Contains(err.Error(), broken.rule) {
					t.Errorf("got %v, want an error about %q", err, broken.rule)
				}
				close(end)
				time.Sleep(2 * time.Hour) // for calls that the suite has abandoned
			})
		})
	}
}
