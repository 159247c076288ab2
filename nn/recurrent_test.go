package nn_test

import (
	"math"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

type newRecurrent = func(*nn.Builder, string, int, int, ...nn.RecurrentOption) *nn.Recurrent

var recurrentKinds = map[string]newRecurrent{"lstm": nn.NewLSTM, "gru": nn.NewGRU}

func buildRecurrent(t testing.TB, d customdevice.Device, define newRecurrent, hidden int, options ...nn.RecurrentOption) (*nn.Recurrent, []*variable.Variable) {
	layer, variables, err := nn.Build(t.Context(), d, 1, func(b *nn.Builder) *nn.Recurrent { return define(b, "rnn", 2, hidden, options...) })
	kit.OK(t, err)
	kit.Destroy(t, variables...)
	return layer, variables
}

func TestRecurrentLayersAgreeWithPyTorch(t *testing.T) {
	checkReferences(t, "testdata/recurrent.safetensors", func(b *nn.Builder, name string) function.Body {
		kind, variant, _ := strings.Cut(name, "_")
		switch variant {
		case "plain":
			return forward(recurrentKinds[kind](b, name, 2, 3))
		case "without_bias":
			return forward(recurrentKinds[kind](b.WithBias(false), name, 2, 3, nn.WithLayers(2)))
		}
		layer := recurrentKinds[kind](b, name, 2, 3, nn.WithLayers(2), nn.WithBidirectional())
		return func(s *ops.Scope, in []ops.Handle) []ops.Handle {
			first, each := make([]nn.RecurrentState, 4), len(in[2:])/4
			for i := range first {
				first[i].Hidden = in[2+i*each]
				if each == 2 {
					first[i].Cell = in[3+i*each]
				}
			}
			y, last := layer.Run(s, in[0], in[1], first)
			results := []ops.Handle{y}
			for _, state := range last {
				results = append(results, []ops.Handle{state.Hidden, state.Cell}[:each]...)
			}
			return results
		}
	})
}

// recurrentPass returns the outputs, the last hidden state and the gradients of the parameters.
func recurrentPass(t *testing.T, s *ops.Scope, layer *nn.Recurrent, variables []*variable.Variable, x, mask ops.Handle) (all []*tensor.Tensor) {
	tape := autodiff.Record(s)
	y, last := layer.Run(s, x, mask, nil)
	hidden := last[len(last)-1].Hidden
	gradients := autodiff.Gradients(tape, ops.Add(s, ops.Sum(s, ops.Mul(s, y, y)), ops.Sum(s, hidden)), variables...)
	kit.OK(t, s.Err())
	for _, h := range append([]ops.Handle{y, hidden}, gradients...) {
		all = append(all, kit.Must(h.Read(t.Context())))
	}
	return all
}

func TestRecurrentKernelsGiveTheBitsOfTheirDecompositionsOnAnyCores(t *testing.T) {
	for name, define := range recurrentKinds {
		// Many rows are cut into blocks. With many features, the cores divide each product, whose sums are cut too.
		// Features that fill whole vectors have loops of their own.
		for _, size := range kit.Size([][2]int{{101, 19}, {2, 350}, {29, 80}}, [][2]int{{101, 19}, {3, 80}}) {
			var want []*tensor.Tensor
			for _, d := range []customdevice.Device{decomposing(kit.CPU(t, 0)), kit.CPU(t, 0), kit.CPU(t, 0, cpu.WithThreads(1))} {
				layer, variables := buildRecurrent(t, d, define, size[1], nn.WithBidirectional())
				kit.Run(t, d, func(s *ops.Scope) {
					mask := ops.Less(s, ops.Const(s, waves(size[0], 4)), kit.Scalar(s, 0.6))
					got := recurrentPass(t, s, layer, variables, ops.Const(s, waves(size[0], 4, 2)), mask)
					if want == nil {
						want = got
					}
					for i := range want {
						if !got[i].Equal(want[i]) {
							t.Errorf("result %d of the %s of size %v differs from its decomposition's", i, name, size)
						}
					}
				})
			}
		}
	}
}

func TestPaddingAnywhereHasNoBearingOnARecurrentLayer(t *testing.T) {
	nan := float32(math.NaN())
	for _, define := range recurrentKinds {
		d := kit.CPU(t, 0)
		layer, variables := buildRecurrent(t, d, define, 3, nn.WithLayers(2), nn.WithBidirectional())
		kit.Run(t, d, func(s *ops.Scope) {
			want := recurrentPass(t, s, layer, variables, ops.Const(s, [][][]float32{{{1, 2}, {-1, 0.5}}}), ops.Handle{})
			x := ops.Const(s, [][][]float32{{{nan, 7}, {1, 2}, {nan, nan}, {-1, 0.5}, {9, 9}}})
			got := recurrentPass(t, s, layer, variables, x, ops.Const(s, [][]int32{{0, 1, 0, 1, 0}}))
			kit.Equal(t, got[1:], want[1:], testutil.TensorsWithin(1e-6, 1e-7))
			kit.Is(t, ops.Gather(s, ops.Const(s, got[0]), 1, ops.Const(s, []int{1, 3})), want[0])
			kit.Is(t, ops.Sum(s, ops.Abs(s, ops.Gather(s, ops.Const(s, got[0]), 1, ops.Const(s, []int{0, 2, 4})))), float32(0))
		})
	}
}

func TestDropoutLiesOnlyBetweenRecurrentLayers(t *testing.T) {
	d := kit.CPU(t, 0)
	layer, _ := buildRecurrent(t, d, nn.NewGRU, 2, nn.WithLayers(2), nn.WithLayerDropout(1))
	top := *layer
	top.Cells = layer.Cells[1:]
	kit.Run(t, d, func(s *ops.Scope) {
		x := ops.Const(s, waves(2, 3, 2))
		read := func(h ops.Handle) *tensor.Tensor { return kit.Must(h.Read(t.Context())) }
		kit.Is(t, layer.Forward(s.In(ops.Training), x), read(top.Forward(s, ops.FillLike(s, x, 0))))
		inferred := read(layer.Forward(s.In(ops.Inference), x))
		layer.Dropout = 0
		kit.Is(t, layer.Forward(s, x), inferred)
	}, ops.WithSeed(1, 0))
}

func TestTheTraceOfARecurrentLayerDoesNotGrowWithTheLength(t *testing.T) {
	d := kit.Parallel(t, 2)
	layer, variables := buildRecurrent(t, d, nn.NewLSTM, 3)
	pass := function.New("pass", func(s *ops.Scope, in []ops.Handle) []ops.Handle {
		tape := autodiff.Record(s)
		return autodiff.Gradients(tape, parallel.Sum(s, layer.Forward(s, in[0])), variables...)
	})
	kit.Run(t, d, func(s *ops.Scope) {
		nodes := func(length int) int {
			return len(kit.Must(pass.Graph(s, parallel.Shard(s, waves(3, length, 2)))).Nodes())
		}
		kit.Equal(t, nodes(200), nodes(2))
	})
}

func TestARecurrentModelTrainsAlikeInMicroBatches(t *testing.T) {
	fit := func(replicas, microBatch int) float64 {
		layer, variables := buildRecurrent(t, kit.Parallel(t, replicas), nn.NewLSTM, 3, nn.WithLayers(2), nn.WithLayerDropout(0.3))
		progress, err := train.Fit(t.Context(), train.Job{
			Data:      kit.Must(dataset.NewTable([]any{waves(5, 3, 2), []int32{3, 0, 1, 2, 3}}, 5)),
			Optimizer: kit.Must(train.NewSGD(t.Context(), variables)), Schedule: train.Constant(1), Steps: 3, MicroBatch: microBatch,
			Loss: func(s *ops.Scope, fields []ops.Handle) ops.Handle {
				return autodiff.Recompute(s, func(s *ops.Scope) []ops.Handle {
					_, last := layer.Run(s, fields[0], fields[1], nil)
					return []ops.Handle{ops.Exp(s, last[1].Hidden)}
				})[0]
			},
		})
		kit.OK(t, err)
		return progress.Loss
	}
	if whole, parts := fit(1, 0), fit(3, 2); math.Abs(whole-parts) > 1e-6 {
		t.Errorf("the loss is %v in parts, and %v for the whole batch", parts, whole)
	}
}

func TestRecurrentLayersRefuseWhatDoesNotFit(t *testing.T) {
	d := kit.CPU(t, 0)
	layer, _ := buildRecurrent(t, d, nn.NewGRU, 3)
	for words, call := range map[string]func(s *ops.Scope, x ops.Handle){
		"[examples, positions, features]": func(s *ops.Scope, x ops.Handle) { layer.Forward(s, ops.Sum(s, x, 0)) },
		"at least one position":           func(s *ops.Scope, x ops.Handle) { layer.Forward(s, ops.Slice(s, x, 1, 0, 0)) },
		"each length":                     func(s *ops.Scope, x ops.Handle) { layer.Run(s, x, ops.Const(s, []int{4, 5}), nil) },
		"integer lengths":                 func(s *ops.Scope, x ops.Handle) { layer.Run(s, x, ops.Const(s, []float32{1, 2}), nil) },
		"the mask is":                     func(s *ops.Scope, x ops.Handle) { layer.Run(s, x, ops.Const(s, []int{1}), nil) },
		"2 first states":                  func(s *ops.Scope, x ops.Handle) { layer.Run(s, x, ops.Handle{}, make([]nn.RecurrentState, 2)) },
		"no cell state":                   func(s *ops.Scope, x ops.Handle) { layer.Run(s, x, ops.Handle{}, []nn.RecurrentState{{Cell: x}}) },
		"float32[examples, 3 hidden":      func(s *ops.Scope, x ops.Handle) { layer.Run(s, x, ops.Handle{}, []nn.RecurrentState{{Hidden: x}}) },
		"nn.NewLSTM":                      func(s *ops.Scope, x ops.Handle) { new(nn.Recurrent).Forward(s, x) },
	} {
		kit.Refused(t, d, func(s *ops.Scope) { call(s, ops.Const(s, waves(2, 4, 2))) }, words)
	}
	_, _, err := nn.Build(t.Context(), d, 1, func(b *nn.Builder) *nn.Recurrent { return nn.NewLSTM(b, "rnn", 2, 3, nn.WithLayers(0)) })
	kit.Error(t, err, tensor.InvalidArgument, "0 layers")
}

// BenchmarkLSTM trains the model "lstm" of the peers' benchmarks.
func BenchmarkLSTM(b *testing.B) {
	const batch, length = 64, 128
	model, variables, err := nn.Build(b.Context(), kit.Parallel(b, 2), 1, func(b *nn.Builder) nn.Layer {
		lastPosition := nn.Func(func(s *ops.Scope, x ops.Handle) ops.Handle {
			return ops.Reshape(s, ops.Slice(s, x, 1, -1, ops.End), -1, 128)
		})
		return nn.Sequential{nn.NewLSTM(b, "lstm", 32, 128, nn.WithLayers(2)), lastPosition, nn.NewDense(b, "out", 128, 10)}
	})
	kit.OK(b, err)
	optimizer := kit.Must(train.NewAdam(b.Context(), variables))
	kit.Destroy(b, append(variables, optimizer.State()...)...)
	labels := make([]int32, 4*batch)
	for i := range labels {
		labels[i] = int32(i * i % 10)
	}
	data := kit.Must(dataset.NewTable([]any{waves(len(labels), length, 32), labels}, batch))
	kit.ReportExamplesPerSecond(b, train.Job{
		Data: data, Optimizer: optimizer, Schedule: train.Constant(1e-3),
		Loss: func(s *ops.Scope, fields []ops.Handle) ops.Handle {
			return ops.CrossEntropy(s, model.Forward(s, fields[0]), fields[1])
		},
	}, batch)
}
