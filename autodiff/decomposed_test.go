package autodiff_test

import (
	"sync"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	tracing "github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// registerDecomposed defines ops that have neither kernel nor rule. Their results are like their first operand.
var registerDecomposed = sync.OnceFunc(func() {
	type buffers = []customdevice.Buffer
	define := func(name string, operands, results int, decompose func(*customdevice.Builder, buffers) buffers) {
		err := customdevice.Register(customdevice.OpDef{
			Name: name, Operands: operands, Pure: true,
			Shape: func(_ customdevice.Attrs, in []customdevice.Type) ([]customdevice.Type, error) {
				return []customdevice.Type{in[0], in[0]}[:results], nil
			},
			Decompose: func(b *customdevice.Builder, _ customdevice.Op, in buffers) buffers { return decompose(b, in) },
		})
		if err != nil {
			panic(err)
		}
	}
	define("ProductAndFirst", 2, 2, func(b *customdevice.Builder, in buffers) buffers {
		return buffers{b.Apply("Mul", nil, in[0], in[1]), in[0]}
	})
	define("SquareTimes", 2, 1, func(b *customdevice.Builder, in buffers) buffers {
		return buffers{b.Apply("Mul", nil, b.ApplyN(2, "ProductAndFirst", nil, in...)...)}
	})
	define("TimesLength", 1, 1, func(b *customdevice.Builder, in buffers) buffers {
		length := customdevice.Attrs{"dtype": tensor.Float32, "shape": []int{}, "value": float64(in[0].Type().Shape().Len())}
		return buffers{b.Apply("Mul", nil, in[0], b.Apply("Fill", length))}
	})
})

func TestADecompositionIsDifferentiated(t *testing.T) {
	registerDecomposed()
	body := func(s *ops.Scope, in []ops.Handle) []ops.Handle {
		tape := autodiff.Record(s)
		loss := parallel.Sum(s, ops.Apply(s, "SquareTimes", nil, in...))
		first := autodiff.Gradients(tape, loss, in...)
		second := tape.Gradient(parallel.Sum(s, first[0]), in[0])
		return []ops.Handle{loss, parallel.AllGather(s, first[0]), first[1], parallel.AllGather(s, second)}
	}
	traced := func(s *ops.Scope, in []ops.Handle) []ops.Handle {
		return tracing.New("decomposed", body).Call(s, in...)
	}
	for _, d := range []customdevice.Device{testkit.CPU(t, 0), testkit.Parallel(t, 2), testkit.Parallel(t, 4)} { // whole, uneven and empty shards
		for _, f := range []tracing.Body{body, traced} {
			testkit.Run(t, d, func(s *ops.Scope) {
				got := f(s, []ops.Handle{parallel.Shard(s, []float32{1, 2, 3}), testkit.Scalar(s, 10)})
				testkit.Is(t, got[0], float32(140))
				testkit.Is(t, got[1], []float32{20, 40, 60})
				testkit.Is(t, got[2], float32(14))
				testkit.Is(t, got[3], []float32{20, 20, 20})
			})
		}
	}
}

func TestADecompositionThatCountsElementsNeedsEvenShards(t *testing.T) {
	registerDecomposed()
	gradient := func(s *ops.Scope, data []float32) ops.Handle {
		tape, x := autodiff.Record(s), parallel.Shard(s, data)
		return parallel.AllGather(s, tape.Gradient(parallel.Sum(s, ops.Apply(s, "TimesLength", nil, x)), x))
	}
	d := testkit.Parallel(t, 2)
	testkit.Run(t, d, func(s *ops.Scope) { testkit.Is(t, gradient(s, []float32{1, 2, 3, 4}), []float32{2, 2, 2, 2}) })
	err := testkit.Try(t, d, func(s *ops.Scope) { gradient(s, []float32{1, 2, 3}) })
	testkit.Error(t, err, tensor.NotFound, "TimesLength", "differs between replicas", "autodiff.Register")
}
