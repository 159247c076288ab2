package autodiff_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	tracing "github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// A cutter takes the ith piece of x.
type cutter func(s *ops.Scope, x ops.Handle, i int) ops.Handle

var cutters = map[string]cutter{
	"rows":            func(s *ops.Scope, x ops.Handle, i int) ops.Handle { return ops.Slice(s, x, 0, i, i+1) },
	"windows":         func(s *ops.Scope, x ops.Handle, i int) ops.Handle { return ops.Slice(s, x, 0, max(i-2, 0), i+1) },
	"every other row": func(s *ops.Scope, x ops.Handle, i int) ops.Handle { return ops.Slice(s, x, 0, i/2*2, i/2*2+1) },
	"the last row":    func(s *ops.Scope, x ops.Handle, _ int) ops.Handle { return ops.Slice(s, x, 0, -1, ops.End) },
	"gathered by one": func(s *ops.Scope, x ops.Handle, i int) ops.Handle { return ops.Gather(s, x, 0, ops.Const(s, i)) },
	"gathered by many": func(s *ops.Scope, x ops.Handle, i int) ops.Handle {
		return ops.Gather(s, x, 0, ops.Const(s, [][]int{{i}, {0}}))
	},
}

func gradientOfPieces(count int, cut cutter) tracing.Body {
	return func(s *ops.Scope, in []ops.Handle) []ops.Handle {
		tape, total := autodiff.Record(s), kit.Scalar(s, 0)
		for i := range count {
			piece := cut(s, in[0], i)
			total = ops.Add(s, total, ops.Sum(s, ops.Mul(s, piece, piece)))
		}
		return []ops.Handle{tape.Gradient(total, in[0])}
	}
}

func TestTheGradientOfManyPiecesCostsAsMuchAsThePieces(t *testing.T) {
	for name, cut := range cutters {
		for _, traced := range []bool{false, true} {
			written := func(rows int) int64 {
				var elements atomic.Int64
				d := customdevice.Intercept(kit.CPU(t, 0), func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
					for _, result := range call.Op.Results {
						elements.Add(int64(result.Len(1)))
					}
					return next(ctx, call)
				})
				body := gradientOfPieces(rows, cut)
				kit.Run(t, d, func(s *ops.Scope) {
					x := ops.Const(s, kit.Must(tensor.Zeros(tensor.Float32, rows, 32)))
					if traced {
						tracing.New("pieces", body).Call(s, x)
					} else {
						body(s, []ops.Handle{x})
					}
				})
				return elements.Load()
			}
			if short, long := written(30), written(300); long > 11*short {
				t.Errorf("%s, traced %t: ten times the rows wrote %d elements for %d", name, traced, long, short)
			}
		}
	}
}

// A view between a value and each piece keeps the pieces apart, and so gives what the ops' own rules do.
func TestJoinedPiecesGiveTheGradientsOfSeparateOnes(t *testing.T) {
	for _, replicas := range []int{1, 3} {
		d := kit.Parallel(t, replicas)
		for seed := range kit.Size[uint64](150, 12) {
			kit.Run(t, d, func(s *ops.Scope) {
				joined := randomPieces(s, seed, func(x ops.Handle) ops.Handle { return x })
				apart := randomPieces(s, seed, func(x ops.Handle) ops.Handle { return ops.ReshapeLike(s, x, x) })
				for order := range joined {
					kit.Equal(t, kit.Must(joined[order].Read(t.Context())), kit.Must(apart[order].Read(t.Context())))
				}
			})
		}
	}
}

// randomPieces returns the first and second derivatives of a sum over pieces, in whole numbers that add up exactly.
func randomPieces(s *ops.Scope, seed uint64, view func(ops.Handle) ops.Handle) (derivatives [2]ops.Handle) {
	r := rand.New(rand.NewPCG(seed, 0))
	data := make([][6]float64, 2+r.IntN(15))
	for i := range 6 * len(data) {
		data[i/6][i%6] = float64(r.IntN(7) - 3)
	}
	x, sharded := ops.Const(s, data), r.IntN(2) == 0
	if sharded {
		x = parallel.Shard(s, data)
	}
	sum := func(h ops.Handle) ops.Handle {
		if h.Type().Kind == customdevice.PerDevice {
			return parallel.Sum(s, h)
		}
		return ops.Sum(s, h)
	}
	shortest := x.Type().ShapeOn(customdevice.Replicas(s.Device()) - 1)
	tape, total := autodiff.Record(s), ops.Const(s, 0.0)
	for range 1 + r.IntN(12) {
		axis := r.IntN(2)
		length := shortest[axis]
		start := r.IntN(length + 1)
		stop := min(start+r.IntN(3), length)
		var piece ops.Handle
		switch choice := r.IntN(5); {
		case choice == 0 && length > 0:
			piece = ops.Gather(s, view(x), axis-2, parallel.Shard(s, []int32{int32(r.IntN(length)), 0}))
		case choice == 1 && length > 0:
			piece = ops.Gather(s, view(x), axis, ops.Const(s, r.IntN(length)))
		case choice == 2 && start > 0:
			piece = ops.Slice(s, view(x), axis-2, -start, ops.End)
		case choice == 3:
			piece = parallel.Vary(s, ops.Slice(s, view(x), axis, start, stop))
		default:
			piece = ops.Slice(s, view(x), axis, start, stop)
		}
		total = ops.Add(s, total, sum(ops.Mul(s, piece, ops.Mul(s, piece, piece))))
	}
	first := tape.Gradient(total, x)
	derivatives = [2]ops.Handle{first, tape.Gradient(sum(ops.Mul(s, first, first)), x)}
	for i := 0; sharded && i < len(derivatives); i++ {
		derivatives[i] = parallel.AllGather(s, derivatives[i])
	}
	return derivatives
}

// Each iteration traces, compiles and runs once.
func BenchmarkGradientOfSlices(b *testing.B) {
	for _, rows := range []int{512, 5120} {
		x := kit.Must(tensor.Zeros(tensor.Float32, rows, 512))
		body := gradientOfPieces(rows, cutters["rows"])
		b.Run(fmt.Sprint("eager/", rows), func(b *testing.B) {
			for b.Loop() {
				kit.Run(b, cpu.New(0), func(s *ops.Scope) { body(s, []ops.Handle{ops.Const(s, x)}) })
			}
		})
		b.Run(fmt.Sprint("traced/", rows), func(b *testing.B) {
			for b.Loop() {
				kit.Run(b, cpu.New(0), func(s *ops.Scope) { tracing.New("pieces", body).Call(s, ops.Const(s, x)) })
			}
		})
	}
}
