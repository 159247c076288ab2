package gpu_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/gpu/gputest"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// reduced returns each reduction of the replicas' values in some types.
func reduced(t *testing.T, d customdevice.Device, replicas int, traced bool) (results []*tensor.Tensor) {
	random, values := rand.New(rand.NewPCG(1, 2)), make([]float64, 301*replicas)
	for i := range values {
		values[i] = 5 * random.NormFloat64()
	}
	body := func(s *ops.Scope, in []ops.Handle) (out []ops.Handle) {
		for _, x := range in {
			for _, r := range []collective.Reduction{collective.Sum, collective.Mean, collective.Product, collective.Min, collective.Max} {
				if x.DType().IsFloat() || r != collective.Mean {
					out = append(out, parallel.AllReduce(s, x, r))
				}
			}
		}
		return out
	}
	if traced {
		body = asGraph(body)
	}
	kit.Run(t, d, func(s *ops.Scope) {
		var in []ops.Handle
		for _, dtype := range []tensor.DType{tensor.Float32, tensor.Float64, tensor.BFloat16, tensor.Int8, tensor.Int64} {
			in = append(in, ops.Cast(s, parallel.Shard(s, values), dtype))
		}
		for _, h := range body(s, append(in, parallel.Vary(s, zeros(s, 0)))) {
			result, err := h.Read(t.Context())
			kit.OK(t, err)
			results = append(results, result)
		}
	})
	return results
}

func TestAllReducesFollowTheTreeWhereverTheReplicasAre(t *testing.T) {
	first, second, cpu := device(t), device(t), kit.CPU(t, 0)
	for i, devices := range [][]customdevice.Device{
		{first}, {first, first}, slices.Repeat([]customdevice.Device{first}, 7), slices.Repeat([]customdevice.Device{first}, 19),
		{first, second}, {first, first, second, second, second}, {first, cpu, first, second, cpu, cpu},
	} {
		want := reduced(t, kit.Parallel(t, len(devices)), len(devices), false)
		for _, traced := range []bool{false, true} {
			kit.Equal(t, fmt.Sprint(i, gputest.Difference(reduced(t, kit.Over(t, devices...), len(devices), traced), want)), fmt.Sprint(i))
		}
	}
}

func TestReplicasOnOneGPUReduceWithoutTheHost(t *testing.T) {
	d, spy := spied(t)
	sum := func(s *ops.Scope, in []ops.Handle) []ops.Handle {
		return []ops.Handle{parallel.AllReduce(s, in[0], collective.Sum)}
	}
	for _, body := range []function.Body{sum, asGraph(sum)} {
		kit.Run(t, kit.Over(t, d, d, d), func(s *ops.Scope) {
			terms := parallel.Pack[float32](s, 1, 2, 4)
			reads := counted(&spy.reads, func() { kit.Is(t, body(s, []ops.Handle{terms})[0], float32(7)) })
			kit.Equal(t, reads, 1) // of the result
		})
	}
}

func TestCollectivesOfOneReplicaLaunchAndReadNothing(t *testing.T) {
	d, spy := spied(t)
	exchange := func(s *ops.Scope, in []ops.Handle) []ops.Handle {
		x := parallel.Vary(s, in[0])
		return []ops.Handle{parallel.AllReduce(s, x, collective.Mean), parallel.Broadcast(s, x, 0), parallel.AllGather(s, x)}
	}
	for _, body := range []function.Body{exchange, asGraph(exchange)} {
		reads := counted(&spy.reads, func() {
			kit.Run(t, kit.Over(t, kit.Must(customdevice.NewFallback(d, customdevice.WithoutHost()))), func(s *ops.Scope) {
				for _, result := range body(s, []ops.Handle{ops.Const(s, []float32{1, 2})}) {
					kit.Is(t, result, []float32{1, 2})
				}
			})
		})
		kit.Equal(t, []int{reads, int(spy.launches.Load())}, []int{3, 0})
	}
}

// lateCPU returns a device that joins an all-reduce only after the hook.
func lateCPU(t *testing.T, hook func(context.Context) error) customdevice.Device {
	return kit.Before(kit.CPU(t, 0), "AllReduce", hook)
}

func TestTheGPUComputesWhileAnExchangeWaits(t *testing.T) {
	d, spy := spied(t)
	const products = 20
	step := function.New("step", func(s *ops.Scope, in []ops.Handle) []ops.Handle {
		sum, x := parallel.AllReduce(s, in[0], collective.Sum), in[1]
		for range products {
			x = ops.MatMul(s, x, x)
		}
		return []ops.Handle{sum, x}
	})
	late := lateCPU(t, func(context.Context) error {
		kit.Eventually(t, "the products are launched", func() bool { return spy.launches.Load() >= products })
		return nil
	})
	kit.Run(t, kit.Over(t, d, late), func(s *ops.Scope) {
		kit.Is(t, step.Call(s, parallel.Pack[float32](s, 1, 2), zeros(s, 2, 2))[0], float32(3))
	})
}

func TestClosingEndsAnExchangeThatWaits(t *testing.T) {
	d, spy := spied(t)
	late := lateCPU(t, func(ctx context.Context) error {
		kit.Eventually(t, "the operand is on its way", func() bool { return spy.reads.Load() > 0 })
		kit.OK(t, d.Close())
		return kit.Block(ctx)
	})
	err := kit.Try(t, kit.Over(t, d, late), func(s *ops.Scope) { parallel.AllReduce(s, parallel.Pack[float32](s, 1, 2), collective.Sum) })
	kit.Error(t, err, tensor.FailedPrecondition, "GPU:0", "closed")
}
