package catalog_test

import (
	"context"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote"
	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

type attrs = customdevice.Attrs

var affineCalls = []struct {
	given attrs
	seen  string
	want  []float32
}{
	{attrs{"label": "a"}, `Affine label="a"`, []float32{1, 2}},
	{attrs{"label": "a", "scale": 1.0, "shift": 0.0}, `Affine label="a"`, []float32{1, 2}},
	{attrs{"label": "a", "scale": 3.0}, `Affine.2 label="a" scale=3`, []float32{3, 6}},
	{attrs{"label": "a", "scale": 3.0, "shift": 0.0}, `Affine.2 label="a" scale=3`, []float32{3, 6}},
	{attrs{"label": "a", "shift": 5.0}, `Affine.3 label="a" scale=1 shift=5`, []float32{6, 7}},
}

func TestAnOlderDeviceGetsTheOpItKnowsOrDeclines(t *testing.T) {
	for _, c := range affineCalls {
		var seen string
		older := customdevice.Intercept(testkit.CPU(t, 0), func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
			if call.Op.Attrs["label"] == nil {
				return next(ctx, call)
			}
			seen = call.Op.Name + " " + call.Op.Attrs.String()
			if call.Op.Name != "Affine" {
				return nil, customdevice.ErrDeclined
			}
			call.Op.Name, call.Op.Attrs = customdevice.OpAlias, nil // which is all that the op once meant
			return next(ctx, call)
		})
		testkit.Run(t, older, func(s *ops.Scope) {
			testkit.Is(t, ops.Apply(s, "Affine", c.given, ops.Const(s, []float32{1, 2})), c.want)
		})
		testkit.Equal(t, seen, c.seen)
	}
}

func TestOptionalAttributesWorkEverywhere(t *testing.T) {
	worker := testkit.Must(remote.Listen(testkit.Loopback(), []customdevice.Device{testkit.CPU(t, 0)}))
	defer worker.Close()
	cluster := testkit.Must(remote.Connect(t.Context(), remote.Jobs{"worker": {worker.Address()}}))
	defer cluster.Close()
	for _, d := range []customdevice.Device{testkit.Parallel(t, 3), testkit.Over(t, cluster.Devices()...)} {
		for _, c := range affineCalls {
			body := func(s *ops.Scope, x []ops.Handle) []ops.Handle {
				tape := autodiff.Record(s)
				y := ops.Apply(s, "Affine", c.given, x[0])
				return []ops.Handle{parallel.AllGather(s, y), parallel.AllGather(s, tape.Gradient(parallel.Sum(s, y), x[0]))}
			}
			traced := func(s *ops.Scope, x []ops.Handle) []ops.Handle { return function.New("affine", body).Call(s, x...) }
			for _, f := range []function.Body{body, traced} {
				testkit.Run(t, d, func(s *ops.Scope) {
					results := f(s, []ops.Handle{parallel.Shard(s, []float32{1, 2})})
					slope := c.want[1] - c.want[0]
					testkit.Is(t, results[0], c.want)
					testkit.Is(t, results[1], []float32{slope, slope})
				})
			}
		}
	}
}

func TestFusionKeepsAnOptionalAttribute(t *testing.T) {
	for abs, want := range map[bool][]float32{false: {0, 0}, true: {0, 4}} {
		f := function.New("chain", func(s *ops.Scope, x []ops.Handle) []ops.Handle {
			return []ops.Handle{ops.Add(s, ops.Apply(s, "Unary", attrs{"abs": abs}, x[0]), x[0])}
		})
		testkit.Run(t, testkit.CPU(t, 0), func(s *ops.Scope) { testkit.Is(t, f.Call(s, ops.Const(s, []float32{-1, 2}))[0], want) })
	}
}

func TestOptionalAttributesAreChecked(t *testing.T) {
	for _, wrong := range []attrs{{"scale": 2.0}, {"label": "a", "scale": 2}, {"label": "a", "other": 1}} {
		err := testkit.Try(t, testkit.CPU(t, 0), func(s *ops.Scope) { ops.Apply(s, "Affine", wrong, testkit.Scalar(s, 1)) })
		testkit.Error(t, err, tensor.InvalidArgument, "takes the attributes")
	}
}
