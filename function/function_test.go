package function_test

import (
	"context"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"gonum.org/v1/gonum/graph/formats/dot"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

type (
	scope   = *ops.Scope
	handles = []ops.Handle
)

func sums(s scope, in handles) handles {
	return handles{ops.Add(s, in[0], in[1]), ops.Add(s, in[1], in[1])}
}

func counted(traces *atomic.Int64, body function.Body, options ...function.Option) *function.Function {
	return function.New("f", func(s scope, in handles) handles {
		traces.Add(1)
		return body(s, in)
	}, options...)
}

func TestOneFunctionRunsEagerlyOrTracedOnAnyDevice(t *testing.T) {
	f := function.New("sums", sums)
	for _, d := range []customdevice.Device{kit.CPU(t, 0), kit.Parallel(t, 2), &kit.CopyOnly{}, kit.Failing(kit.Parallel(t, 2), "none", nil)} {
		kit.Run(t, d, func(s scope) {
			in := handles{kit.Scalar(s, 2), kit.Scalar(s, 3)}
			for _, out := range []handles{sums(s, in), f.Call(s, in...), f.Call(s.On(nil), in...)} {
				kit.Is(t, out[0], float32(5))
				kit.Is(t, out[1], float32(6))
			}
		})
	}
}

func TestWhatCannotBeTracedSaysSo(t *testing.T) {
	d, other := kit.Parallel(t, 2), kit.CPU(t, 2)
	for words, misuse := range map[string]func(scope, ops.Handle){
		"reads a traced value": func(s scope, x ops.Handle) { _, _ = x.Read(s.Context()) },
		"moves data":           func(s scope, _ ops.Handle) { parallel.Shard(s, []int{1}) },
		"onto or off":          func(s scope, x ops.Handle) { parallel.Unpack(s, x) },
		"another device":       func(s scope, x ops.Handle) { ops.Neg(s.On(other), x) },
	} {
		f := function.New("f", func(s scope, in handles) handles { misuse(s, in[0]); return handles{in[0], in[0]} })
		err := kit.Try(t, d, func(s scope) { kit.Error(t, f.Call(s, kit.Scalar(s, 1))[1].Err(), function.ErrUntraceable) })
		kit.Error(t, err, tensor.FailedPrecondition, words, "function_test.go")
	}
	var leaked ops.Handle
	leaky := function.New("f", func(s scope, in handles) handles {
		leaked = s.Keep(ops.Neg(s, in[0]))
		kit.Equal(t, leaked.String(), "<a traced float32[]>")
		return nil
	})
	err := kit.Try(t, d, func(s scope) { leaky.Call(s, kit.Scalar(s, 1)); ops.Neg(s, leaked) })
	kit.Error(t, err, tensor.FailedPrecondition, "outside its trace")
}

func TestACallReachesEachComponentAsOneItemWithItsCollectives(t *testing.T) {
	var calls atomic.Int64
	counting := customdevice.Intercept(kit.CPU(t, 0), func(ctx context.Context, c customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
		if c.Method == customdevice.MethodExecute && c.Op.Name != customdevice.OpAlias {
			calls.Add(1)
			kit.Equal(t, c.Op.Graph().Name(), "product")
		}
		return next(ctx, c)
	}, customdevice.WithWholeCalls())
	f := function.New("product", func(s scope, in handles) handles {
		return handles{parallel.AllReduce(s, in[0], collective.Product), parallel.DeviceIndex(s)}
	})
	kit.Run(t, kit.Over(t, counting, &kit.CopyOnly{}), func(s scope) {
		out := f.Call(s, parallel.Pack(s, 7, 9))
		kit.Is(t, out[0], 63)
		kit.Parts[int32](t, s, out[1], 0, 1)
	})
	kit.Equal(t, calls.Load(), 1)
}

func TestFunctionsCaptureAssignDrawCallAndDifferentiate(t *testing.T) {
	d := kit.Parallel(t, 2)
	var scale ops.Handle
	kit.Run(t, d, func(s scope) { scale = s.Keep(kit.Scalar(s, 3)) })
	defer scale.Release()
	var traces atomic.Int64
	run := func(traced bool) (results []*tensor.Tensor) {
		w := kit.Variable(t, d, "w", float32(2))
		inner := function.New("inner", func(s scope, in handles) handles { return handles{ops.Mul(s, ops.Mul(s, in[0], w.Read(s)), scale)} })
		step := func(s scope, in handles) handles {
			tape := autodiff.Record(s)
			noisy := ops.Add(s, ops.Mul(s, in[0], ops.RandomUniform(s, in[0])), ops.RandomNormal(s, in[0]))
			gradients := autodiff.Gradients[ops.Source](tape, parallel.Mean(s, inner.Call(s, noisy)[0]), w, scale)
			w.AssignSub(s, gradients[0])
			return handles{gradients[1], {}, w.Read(s)}
		}
		if f := counted(&traces, step); traced {
			step = func(s scope, in handles) handles { return f.Call(s, in...) }
		}
		for number := range uint64(2) {
			kit.Run(t, d, func(s scope) {
				x := parallel.Shard(s, []float32{1, 2, 3})
				for range 2 {
					out := s.Tidy(func(s scope) handles { return step(s, handles{x}) })
					kit.Equal(t, out[1].IsZero(), true)
					results = append(results, kit.Must(out[0].Read(t.Context())), kit.Must(out[2].Read(t.Context())))
				}
				tape := autodiff.Record(s)
				kit.Is(t, tape.Gradient(parallel.Sum(s, inner.Call(s, x)[0]), w), float32(18))
			}, ops.WithSeed(1, number))
		}
		return append(results, kit.Must(ops.Eval(t.Context(), d, w.Read)))
	}
	got := run(true)
	kit.Equal(t, got, run(false))
	kit.Equal(t, []any{traces.Load(), got[0].Equal(got[2]), got[0].Equal(got[4])}, []any{int64(1), false, false})
}

func TestAFailedAssertionEndsTheCallAndUndoesItsAssignments(t *testing.T) {
	for _, d := range []customdevice.Device{kit.Parallel(t, 2), kit.Over(t, &kit.CopyOnly{}, &kit.CopyOnly{})} {
		total := kit.Variable(t, d, "total", 0)
		f := function.New("f", func(s scope, in handles) handles {
			ops.Assert(s, in[1], "the flag is set")
			total.AssignAdd(s, parallel.AllReduce(s, in[0], collective.Sum))
			return nil
		})
		kit.Refused(t, d, func(s scope) { f.Call(s, parallel.Pack(s, 1, 2), parallel.Pack(s, true, false)) },
			"Assert on", "replica 1 of 2", "function_test.go", `"the flag is set"`)
		kit.Run(t, d, func(s scope) {
			f.Call(s, parallel.Pack(s, 1, 2), parallel.Pack(s, true, true))
			kit.Is(t, total.Read(s), 3)
		})
	}
}

func TestTracesAreCachedByShapeAndTheCacheIsBounded(t *testing.T) {
	var traces atomic.Int64
	d, f := kit.Parallel(t, 2), counted(&traces, sums, function.WithCacheSize(2))
	call := func(rows int, mode ops.Mode) int64 {
		kit.Run(t, d, func(s scope) { f.Call(s.In(mode), parallel.Shard(s, make([]float32, rows)), kit.Scalar(s, 1)) })
		return traces.Load()
	}
	var first sync.WaitGroup
	for range 8 {
		first.Go(func() { call(3, 0) })
	}
	first.Wait()
	kit.Equal(t, []int64{call(3, 0), call(4, 0), call(3, 0), call(3, ops.Training), call(3, 0), call(4, 0)}, []int64{1, 2, 2, 3, 3, 4})
}

func TestAReleasedCaptureIsTracedAgain(t *testing.T) {
	var captured ops.Handle
	d, f := kit.CPU(t, 0), function.New("f", func(s scope, _ handles) handles { return handles{ops.Neg(s, captured)} })
	for value := range 3 {
		kit.Run(t, d, func(s scope) {
			captured = ops.Const(s, value)
			kit.Is(t, f.Call(s)[0], -value)
		})
	}
}

func TestRechecksCatchABodyThatChanges(t *testing.T) {
	for changeAt, want := range map[int]string{2: "cannot be traced", 3: "last 1 calls"} {
		d, calls := kit.CPU(t, 0), 0
		f := function.New("f", func(s scope, _ handles) handles { return handles{ops.Const(s, calls >= changeAt)} }, function.WithRechecks())
		var err error
		for ; err == nil && calls < 9; err = kit.Try(t, d, func(s scope) { f.Call(s) }) {
			calls++
		}
		kit.Error(t, err, tensor.FailedPrecondition, want, "Const at function/function_test.go")
	}
}

func TestLoggingSeesEveryOpInsideACallThatRunsWhole(t *testing.T) {
	f := function.New("f", func(s scope, in handles) handles { return handles{ops.Exp(s, ops.Scale(s, in[0], 2))} })
	for want, d := range map[string]customdevice.Device{
		"Upload Const Mul Exp":      kit.CPU(t, 0),
		"Upload Upload Mul Exp":     kit.Failing(kit.CPU(t, 0), "none", nil),
		"Upload Const Mul Exp Call": kit.Parallel(t, 2),
	} {
		logged := logging.New(d, logging.WithFilter(func(e logging.Entry) bool { return e.Kind != logging.Wait }))
		kit.Run(t, logged, func(s scope) { f.Call(s, ops.Const(s, []float32{1, 2})) })
		var names []string
		for _, e := range logged.Record() {
			names = append(names, e.Name)
		}
		kit.Equal(t, strings.Join(names, " "), want)
	}
}

func TestNamesStayTextInAPrintedGraph(t *testing.T) {
	const name = "a\"];\n&lt;\\N"
	v := kit.Variable(t, kit.CPU(t, 0), name, 1.0)
	kit.Run(t, v.Device(), func(s scope) {
		g := kit.Must(function.New(name, func(s scope, _ handles) handles { return handles{v.Read(s)} }).Graph(s))
		kit.Equal(t, strings.Count(g.String(), "\n"), 3)
		parsed := kit.Must(dot.ParseString(g.DOT())).Graphs[0].Stmts
		kit.Equal(t, len(parsed), 1+3+2) // the label, the vertices and the edges
	})
}

func TestAValueThatArrivesTwiceHasOneGradient(t *testing.T) {
	w := kit.Variable(t, kit.CPU(t, 0), "w", float32(3))
	kit.Run(t, w.Device(), func(s scope) {
		x := w.Read(s)
		for _, other := range []func(scope, handles) (ops.Handle, ops.Source){
			func(_ scope, in handles) (ops.Handle, ops.Source) { return in[1], in[1] },
			func(scope, handles) (ops.Handle, ops.Source) { return x, x },
			func(s scope, _ handles) (ops.Handle, ops.Source) { return w.Read(s), w },
		} {
			kit.Is(t, s.Tidy(func(s scope) handles {
				return function.New("f", func(s scope, in handles) handles {
					tape := autodiff.Record(s)
					factor, source := other(s, in)
					return handles{tape.Gradient(ops.Mul(s, in[0], factor), source)}
				}).Call(s, x, x)
			})[0], float32(6))
		}
	})
}

func TestADeviceMayRunItsOwnFormOfAGraph(t *testing.T) {
	rewriting := customdevice.Intercept(kit.CPU(t, 0), func(ctx context.Context, c customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
		if g := c.Op.Graph(); g != nil {
			nodes := slices.Repeat(g.Nodes(), 3)
			nodes[2].Op.Name = "Abs"
			c.Op.Attrs = customdevice.Attrs{"graph": kit.Must(customdevice.NewGraph("own", 1, g.Inputs(), nodes, []customdevice.Value{3}))}
		}
		return next(ctx, c)
	}, customdevice.WithWholeCalls())
	f := function.New("f", func(s scope, in handles) handles { return handles{ops.Neg(s, in[0])} })
	kit.Run(t, logging.New(rewriting), func(s scope) { kit.Is(t, f.Call(s, ops.Const(s, 2))[0], 2) })
}
