package cpu_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/driver"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

func shapeOf(x ops.Handle) tensor.Shape { return x.Type().Shape() }

func noise(s scope, shape ...int) ops.Handle {
	return ops.RandomUniform(s, ops.Fill(s, tensor.Float32, 0, shape...))
}

// readAll returns the values of each replica.
func readAll(t *testing.T, s scope, all handles) (values []*tensor.Tensor) {
	for _, h := range all {
		parts := handles{h}
		if h.Type().Kind == customdevice.PerDevice && customdevice.Replicas(s.Device()) > 1 {
			parts = parallel.UnpackReplicas(s, h)
		}
		for _, part := range parts {
			values = append(values, read(t, part))
		}
	}
	return values
}

func traced(body function.Body) function.Body {
	f := function.New("random", body)
	return func(s scope, in handles) handles { return f.Call(s, in...) }
}

// rearranged makes a value of rank 2 or more from x, and perhaps from another of those so far.
func rearranged(s scope, rng *rand.Rand, x ops.Handle, others handles) ops.Handle {
	shape := shapeOf(x)
	rank, axis := len(shape), rng.IntN(len(shape))
	slice := func() ops.Handle {
		start := rng.IntN(shape[axis])
		return ops.Slice(s, x, axis, start, start+1+rng.IntN(shape[axis]-start))
	}
	switch move := rng.IntN(8); {
	case shape.Len() > 1<<14 || move < 2:
		return slice()
	case move < 4:
		return ops.Transpose(s, x, rng.Perm(rank)...)
	case move == 4:
		other := slices.Repeat(tensor.Shape{1}, 2+rng.IntN(3))
		at := 0
		for left, factor := shape.Len(), 2; left > 1; at = rng.IntN(len(other)) {
			for left%factor != 0 {
				factor++
			}
			other[at], left = other[at]*factor, left/factor
		}
		return ops.Reshape(s, x, other...)
	case move == 5:
		return ops.Concat(s, axis-rank*rng.IntN(2), slice(), x, slice())
	}
	for _, i := range rng.Perm(len(others)) {
		y := shapeOf(others[i])
		if fits := len(y) == 2 || y[:len(y)-2].Equal(shape[:rank-2]); !fits || shape.Len()*y.Len() > 1<<22 {
			continue
		}
		switch {
		case y[len(y)-2] == shape[rank-1]:
			return ops.MatMul(s, x, others[i])
		case y[len(y)-1] == shape[rank-1]:
			return ops.MatMul(s, x, others[i], ops.TransposeB)
		case y[len(y)-2] == shape[rank-2]:
			return ops.MatMul(s, x, others[i], ops.TransposeA)
		}
	}
	return ops.Tanh(s, x)
}

func TestRandomProgramsOfCopiesAndProductsGiveTheEagerBits(t *testing.T) {
	devices := []customdevice.Device{newDevice(t, 1), newDevice(t, 2)}
	for seed := range kit.Size[uint64](1000, 60) {
		body := func(s scope, in handles) (out handles) {
			rng, values := rand.New(rand.NewPCG(seed, 0)), slices.Clone(in)
			for range 2 + rng.IntN(10) {
				x := values[len(values)-1-rng.IntN(1+rng.IntN(min(len(values), 3)))]
				values = append(values, rearranged(s, rng, x, values))
				if rng.IntN(10) == 0 {
					out = append(out, x)
				}
			}
			return append(out, values[len(values)-1])
		}
		run := func(body function.Body) (results []*tensor.Tensor) {
			kit.Run(t, devices[seed%2], func(s scope) {
				own := ops.RandomUniform(s, parallel.Vary(s, noise(s, 2, 3, 4, 18)))
				results = readAll(t, s, body(s, handles{noise(s, 18, 12), own}))
			}, ops.WithSeed(seed, 0))
			return results
		}
		if got, want := run(traced(body)), run(body); !slices.EqualFunc(got, want, (*tensor.Tensor).Equal) {
			t.Fatalf("seed %d gives %v, want %v", seed, got, want)
		}
	}
}

func TestCopiesThatAreReadInPlaceTakeNoMemory(t *testing.T) {
	const side = 512 // of a matrix of 1 MiB
	for name, body := range map[string]function.Body{
		"a product of a transposed slice": func(s scope, in handles) handles {
			return handles{ops.MatMul(s, ops.Slice(s, in[0], 0, 3, 5), ops.Transpose(s, ops.Slice(s, in[0], 0, 1, side), 1, 0))}
		},
		"a product for each head": func(s scope, in handles) handles {
			heads := ops.Transpose(s, ops.Reshape(s, in[0], side, 64, -1), 1, 0, 2)
			return handles{ops.MatMul(s, heads, heads, ops.TransposeA)}
		},
		"a join of slices of a transpose": func(s scope, in handles) handles {
			turned := ops.Transpose(s, in[0], 1, 0)
			return handles{ops.Concat(s, 1, ops.Slice(s, turned, 1, 0, 2), ops.Slice(s, turned, 1, 7, 8))}
		},
	} {
		for _, replicas := range []int{1, 2} {
			d := newDevice(t, replicas, cpu.WithMemoryLimit(int64(5*side*side/replicas)))
			x := handles{kept(t, d, func(s scope) ops.Handle { return ops.Fill(s, tensor.Float32, 1, side, side) })}
			kit.Error(t, kit.Try(t, d, func(s scope) { body(s, x) }), tensor.ResourceExhausted)
			if err := kit.Try(t, d, func(s scope) { traced(body)(s, x) }); err != nil {
				t.Errorf("%s on %d replicas: %v", name, replicas, err)
			}
		}
	}
}

// The variables of a random update are square, and just large enough to be updated in place.
const updatedSide = 96

// randomUpdate returns a function of sharded rows and a mirrored matrix, that assigns to some of the variables.
func randomUpdate(seed uint64, variables []*variable.Variable) function.Body {
	return func(s scope, in handles) (out handles) {
		rng, rows, values := rand.New(rand.NewPCG(seed, 1)), in[0], handles{in[1]}
		anyVariable := func() *variable.Variable { return variables[rng.IntN(len(variables))] }
		anyValue := func() ops.Handle {
			if rng.IntN(3) == 0 {
				return anyVariable().Read(s)
			}
			return values[len(values)-1-rng.IntN(min(len(values), 3))]
		}
		forward := func() ops.Handle {
			return ops.MatMul(s, rows, anyValue(), []ops.Transposed{0, ops.TransposeB}[rng.IntN(2)])
		}
		for range 3 + rng.IntN(14) {
			x := anyValue()
			switch rng.IntN(16) {
			case 0, 1:
				anyVariable().Assign(s, x)
			case 2, 3:
				anyVariable().AssignSub(s, x)
			case 4:
				out = append(out, []ops.Handle{x, ops.Reshape(s, x, -1), rows, ops.AllFinite(s, x)}[rng.IntN(4)])
			case 5:
				x = ops.Sub(s, x, anyValue())
			case 6:
				x = ops.MulAdd(s, x, kit.Scalar(s, 0.5), anyValue())
			case 7:
				x = ops.Tanh(s, ops.Mul(s, x, x))
			case 8:
				x = ops.Where(s, ops.Less(s, x, anyValue()), x, ops.Neg(s, anyValue()))
			case 9:
				x = ops.Cast(s, ops.Scale(s, ops.Cast(s, x, tensor.Float64), 0.3), tensor.Float32)
			case 10:
				x = ops.Add(s, x, ops.Mean(s, anyValue(), []int{0, 1}[:1+rng.IntN(2)]...))
			case 11:
				x = ops.Transpose(s, x, 1, 0)
			case 12:
				rows = ops.Tanh(s, ops.ReLU(s, ops.Add(s, forward(), ops.Mean(s, x, 0))))
			case 13:
				x = parallel.AllReduce(s, ops.MatMul(s, ops.Tanh(s, forward()), rows, ops.TransposeA), collective.Sum)
			case 14:
				own := ops.Mul(s, x, ops.Sum(s, rows, 0))
				x = ops.Tanh(s, parallel.AllReduce(s, own, []collective.Reduction{collective.Sum, collective.Max}[rng.IntN(2)]))
			case 15:
				x = ops.Add(s, parallel.Broadcast(s, parallel.Vary(s, x), 0), noise(s, updatedSide, updatedSide))
			}
			values = append(values, x)
		}
		anyVariable().AssignAdd(s, values[len(values)-1])
		return out
	}
}

func TestRandomUpdatesOfLargeVariablesGiveTheEagerBits(t *testing.T) {
	wrapped := func(index int) customdevice.Device { return kit.Failing(kit.CPU(t, index), "none", nil) }
	plain := kit.Over(t, wrapped(0), wrapped(1), wrapped(2))
	pairs := [][2]customdevice.Device{
		{newDevice(t, 3), plain}, {newDevice(t, 1), wrapped(0)}, {kit.Over(t, kit.CPU(t, 0), wrapped(1), kit.CPU(t, 2)), plain},
	}
	for seed := range kit.Size[uint64](150, 12) {
		run := func(d customdevice.Device, prepare func(function.Body) function.Body) (results []*tensor.Tensor) {
			var variables []*variable.Variable
			for i := range 3 {
				v := kit.Must(variable.New(t.Context(), d, fmt.Sprint("v", i), [updatedSide][updatedSide]float32{}))
				defer v.Destroy(t.Context())
				kit.Run(t, d, func(s scope) { v.Assign(s, noise(s, updatedSide, updatedSide)) }, ops.WithSeed(seed, uint64(i)))
				variables = append(variables, v)
			}
			body := prepare(randomUpdate(seed, variables))
			var late handles // results that are read only when all steps are over
			for step := range uint64(3) {
				kit.Run(t, d, func(s scope) {
					rows := ops.RandomUniform(s, parallel.Shard(s, make([][updatedSide]float32, 2+seed%7)))
					out := body(s, handles{rows, noise(s, updatedSide, updatedSide)})
					if step == 0 {
						results = readAll(t, s, out)
						return
					}
					for _, h := range out {
						late = append(late, s.Keep(h))
					}
				}, ops.WithSeed(seed, 3+step))
			}
			kit.Run(t, d, func(s scope) {
				for _, v := range variables {
					results = append(results, readAll(t, s, handles{parallel.Vary(s, v.Read(s))})...)
				}
				results = append(results, readAll(t, s, late)...)
			})
			for _, h := range late {
				h.Release()
			}
			return results
		}
		pair := pairs[seed%3]
		got, want := run(pair[0], traced), run(pair[1], func(body function.Body) function.Body { return body })
		if !slices.EqualFunc(got, want, (*tensor.Tensor).Equal) {
			t.Fatalf("seed %d gives %v, want %v", seed, got, want)
		}
	}
}

// A countdown is a context that ends once it has been looked at so many times.
type countdown struct {
	context.Context
	looks atomic.Int64
}

func (c *countdown) Err() error {
	if c.looks.Add(-1) < 0 {
		return context.Canceled
	}
	return nil
}

// cancelledGraphs returns a training step, and graphs that end with each kind of sum, after which nothing looks again.
func cancelledGraphs(t *testing.T, replicas int) (graphs []*customdevice.Graph) {
	d := newDevice(t, replicas)
	filters, weight := filledVariable(t, d, "filters", 0, 8, 2, 3, 3), filledVariable(t, d, "weight", 0, 300, 6*6*8)
	features := func(s scope, images ops.Handle) ops.Handle {
		return ops.Reshape(s, ops.Conv2D(s, images, filters.Read(s), ops.WithPadding(1)), -1, 6*6*8)
	}
	for _, body := range []function.Body{
		func(s scope, in handles) handles {
			tape := autodiff.Record(s)
			loss := parallel.Mean(s, ops.LogSoftmax(s, ops.MatMul(s, features(s, in[0]), weight.Read(s), ops.TransposeB)))
			gradients := autodiff.Gradients(tape, loss, filters, weight)
			filters.AssignSub(s, gradients[0])
			weight.AssignSub(s, gradients[1])
			return handles{loss, ops.AllFinite(s, gradients...)}
		},
		func(s scope, in handles) handles {
			x := features(s, in[0])
			return handles{parallel.AllReduce(s, ops.MatMul(s, x, x, ops.TransposeA), collective.Sum)}
		},
		func(s scope, in handles) handles {
			return handles{parallel.AllReduce(s, features(s, in[0]), collective.Max)}
		},
	} {
		kit.Run(t, d, func(s scope) {
			graphs = append(graphs, kit.Must(function.New("f", body).Graph(s, parallel.Shard(s, [6][6][6][2]float32{}))))
		})
	}
	return graphs
}

// callerOf returns a function that runs a graph on a union, always with the same random operands, and reads the results.
func callerOf(t *testing.T, d customdevice.Device, g *customdevice.Graph) func(running, reading context.Context) ([]*tensor.Tensor, error) {
	members, rng := customdevice.Leaves(d), rand.New(rand.NewPCG(1, 2))
	union, calls := driver.Unite(members, []int{0, 1, 2}[:len(members)]), make([]driver.Call, len(members))
	op := driver.Op{Op: customdevice.Op{Name: customdevice.OpCall, Attrs: customdevice.Attrs{"graph": g}}}
	for _, v := range g.Outputs() {
		op.Results = append(op.Results, g.Type(v))
	}
	for _, typ := range g.Inputs() {
		values := make([]float32, typ.ShapeOn(0).Len())
		for i := range values {
			values[i] = rng.Float32() - 0.5
		}
		for member, own := range kit.Must(union.Upload(t.Context(), kit.Must(tensor.New(values, typ.ShapeOn(0)...)))) {
			calls[member].Site = &customdevice.Site{Replica: member, Replicas: len(members)}
			calls[member].Operands = append(calls[member].Operands, own[0])
			t.Cleanup(func() { members[member].Free(own[0]) })
		}
	}
	return func(running, reading context.Context) (values []*tensor.Tensor, _ error) {
		results, err := union.Execute(running, &op, calls, true)
		for member, own := range results {
			for _, b := range own {
				values = append(values, kit.Must(members[member].Download(reading, customdevice.Site{}, b)))
			}
		}
		for member, own := range results {
			for _, b := range own {
				clear(driver.View(members[member], b).Bytes()) // or the next call would find its results ready in the pool
				members[member].Free(b)
			}
		}
		return values, err
	}
}

func TestACallThatIsCancelledAtAnyMomentFailsWholeAndKeepsItsOperands(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(3))
	ended, cancel := context.WithCancel(t.Context()) // which must not stop an update that has been promised
	cancel()
	for _, replicas := range kit.Size([]int{1, 2, 3}, []int{2}) {
		for i, g := range cancelledGraphs(t, replicas) {
			d := newDevice(t, replicas)
			call := callerOf(t, d, g)
			want, before := kit.Must(call(t.Context(), t.Context())), memoryOf(d).InUse
			for looks := int64(0); ; looks += kit.Size[int64](1, 1+looks/8) {
				ctx := &countdown{Context: t.Context()}
				ctx.looks.Store(looks)
				got, err := call(ctx, ended)
				kit.Equal(t, memoryOf(d).InUse, before)
				if errors.Is(err, context.Canceled) {
					continue
				}
				if looks == 0 || err != nil || !slices.EqualFunc(got, want, (*tensor.Tensor).Equal) {
					t.Errorf("graph %d on %d replicas, cancelled after %d looks: got %v and %v, want %v", i, replicas, looks, got, err, want)
				}
				break
			}
		}
	}
}
