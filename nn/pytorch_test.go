package nn_test

import (
	"bytes"
	"fmt"
	"maps"
	"math"
	"os"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/variable"
)

func against(loss func(*ops.Scope, ops.Handle, ops.Handle) ops.Handle) nn.Layer {
	return nn.Func(func(s *ops.Scope, x ops.Handle) ops.Handle {
		return loss(s, x, ops.BroadcastLike(s, ops.Const(s, []float64{0, 1, 0.25, 1}), x))
	})
}

func layerNamed(b *nn.Builder, name string) nn.Layer {
	switch path.Base(name) {
	case "dense":
		return nn.NewDense(b, name, 4, 3)
	case "conv":
		return nn.NewConv2D(b, name, 2, 5, 3, ops.WithStride(2, 1), ops.WithPadding(1, 2))
	case "embedding":
		return nn.NewEmbedding(b, name, 5, 3)
	case "layer_norm":
		return nn.NewLayerNorm(b, name, 4)
	case "batch_norm":
		return nn.NewBatchNorm(b, name, 2)
	case "attention":
		return nn.NewAttention(b, name, 6, 2)
	case "causal":
		return nn.NewCausalAttention(b, name, 6, 2)
	}
	return map[string]nn.Layer{
		"max_pool": nn.MaxPool2D(3, ops.WithStride(2), ops.WithPadding(1)), "average_pool": nn.AveragePool2D(2, ops.WithPadding(1)),
		"flatten": nn.Sequential{nn.ChannelsFirst(), nn.Flatten()},
		"relu":    nn.ReLU(), "gelu": nn.GELU(), "tanh": nn.Tanh(), "sigmoid": nn.Sigmoid(),
		"squared_error": against(nn.SquaredError), "binary": against(nn.BinaryCrossEntropy),
		"cross_entropy": nn.Func(func(s *ops.Scope, x ops.Handle) ops.Handle {
			return nn.CrossEntropy(s, x, ops.ArgMax(s, ops.Neg(s, x), 1))
		}),
	}[path.Base(name)]
}

func TestEveryLayerAgreesWithPyTorchOnAnyReplicas(t *testing.T) {
	checkLayers(t, "testdata/pytorch.safetensors", func(*tensor.Tensor) cmp.Option { return testutil.TensorsWithin(2e-5, 1e-5) })
}

// checkLayers runs the cases in a file from bench/fixtures.py. The batches have 3 examples, so the shards are uneven
// on 2 replicas, and one is empty on 4.
func checkLayers(t *testing.T, fixtures string, near func(want *tensor.Tensor) cmp.Option) {
	expected := kit.Must(dataset.ReadSafetensors(bytes.NewReader(kit.Must(os.ReadFile(fixtures)))))
	unchecked := maps.Clone(expected)
	for key := range expected {
		name, isCase := strings.CutSuffix(key, ":x")
		if !isCase {
			continue
		}
		t.Run(name, func(t *testing.T) {
			take := func(key string) *tensor.Tensor {
				delete(unchecked, key)
				return expected[key]
			}
			agrees := func(s *ops.Scope, h ops.Handle, key string) {
				t.Helper()
				if h.Type().Kind == customdevice.PerDevice {
					h = parallel.AllGather(s, h)
				}
				want := take(key)
				if diff := cmp.Diff(want, kit.Must(h.Read(t.Context())), near(want)); diff != "" {
					t.Errorf("%s on %d replicas:\n%s", key, customdevice.Replicas(s.Device()), diff)
				}
			}
			for _, d := range []customdevice.Device{kit.CPU(t, 0), kit.Parallel(t, 2), kit.Parallel(t, 4)} {
				layer, variables, err := nn.Build(t.Context(), d, 0, func(b *nn.Builder) nn.Layer { return layerNamed(b, name) })
				kit.OK(t, err)
				kit.Destroy(t, variables...)
				kit.OK(t, variable.LoadWeights(t.Context(), fixtures, variables, variable.WithOthersIgnored()))
				kit.Run(t, d, func(s *ops.Scope) {
					tape, x := autodiff.Record(s), parallel.Shard(s, take(key))
					y := layer.Forward(s.In(ops.Training), x)
					target := parallel.Sum(s, ops.Mul(s, y, parallel.Shard(s, take(name+":weights"))))
					if agrees(s, y, name+":y"); x.DType().IsFloat() {
						agrees(s, tape.Gradient(target, x), key+":gradient")
					}
					for _, v := range variables {
						if take(v.Name()); v.Trainable() {
							agrees(s, tape.Gradient(target, v), v.Name()+":gradient")
						} else {
							agrees(s, v.Read(s), v.Name()+":after")
						}
					}
					agrees(s, layer.Forward(s.In(ops.Inference), x), name+":inferred")
				})
			}
		})
	}
	kit.Equal(t, len(unchecked), 0)
}

func TestDropoutMasksAreFreshAndTheSameOnAnyReplicas(t *testing.T) {
	masks := func(d customdevice.Device, step uint64) (masks [][]float32) {
		kit.Run(t, d, func(s *ops.Scope) {
			ones := ops.FillLike(s, parallel.Shard(s, [3][400]float32{}), 1)
			for range 2 {
				all := kit.Must(parallel.AllGather(s, nn.Dropout(0.75).Forward(s.In(ops.Training), ones)).Read(t.Context()))
				masks = slices.AppendSeq(masks, slices.Chunk(kit.Must(tensor.View[float32](all)), 400))
			}
			kit.Equal(t, nn.Dropout(0.75).Forward(s.In(ops.Inference), ones) == ones, true)
		}, ops.WithSeed(1, step))
		return masks
	}
	want := masks(kit.CPU(t, 0), 0)
	for _, replicas := range []int{1, 2, 4} {
		kit.Equal(t, masks(kit.Parallel(t, replicas), 0), want)
	}
	seen := map[string]bool{}
	for _, mask := range append(masks(kit.CPU(t, 0), 1), want...) {
		seen[fmt.Sprint(mask)] = true
		kept := slices.DeleteFunc(mask, func(x float32) bool { return x == 0 })
		if len(kept) < 70 || len(kept) > 130 || slices.Min(kept) != 4 || slices.Max(kept) != 4 {
			t.Errorf("of 400 ones, %v were kept", kept)
		}
	}
	kit.Equal(t, len(seen), 12) // 3 examples, 2 layers, 2 steps
}

func TestBatchNormUsesTheWholeBatch(t *testing.T) {
	d := kit.Parallel(t, 2)
	norm, variables, err := nn.Build(t.Context(), d, 0, func(b *nn.Builder) *nn.BatchNorm { return nn.NewBatchNorm(b, "n", 1) })
	kit.OK(t, err)
	kit.Destroy(t, variables...)
	norm.Epsilon, norm.Momentum = 0, 1
	kit.Run(t, d, func(s *ops.Scope) {
		y := norm.Forward(s.In(ops.Training), parallel.Pack(s, [][]float32{{1}, {2}, {3}}, [][]float32{{10}}))
		kit.Is(t, parallel.Unpack(s, y)[1], [][]float32{{float32(6 / math.Sqrt(12.5))}})
		kit.Is(t, norm.RunningMean.Read(s), []float32{4})
		kit.Is(t, norm.RunningVariance.Read(s), []float32{12.5 * 4 / 3})
	})
}

func TestMisusedLayersSayWhatIsWrong(t *testing.T) {
	d := kit.Parallel(t, 2)
	layers, variables, err := nn.Build(t.Context(), d, 0, func(b *nn.Builder) map[string]nn.Layer {
		return map[string]nn.Layer{
			"channels must come last": nn.NewConv2D(b, "a", 1, 2, 1), "do not divide": nn.Sequential{nn.Func(firstRow), nn.NewAttention(b, "b", 4, 3)},
			"the layer's 1 features": nn.NewLayerNorm(b, "c", 1), "more than one value": nn.NewBatchNorm(b, "d", 4),
			"from 0 to 1": nn.Dropout(1.5), "does not fit": nn.MaxPool2D(2), "at most half": nn.AveragePool2D(1, ops.WithPadding(1)),
			"reshape one": nn.Func(func(s *ops.Scope, x ops.Handle) ops.Handle { return nn.SquaredError(s, x, nn.Flatten().Forward(s, x)) }),
		}
	})
	kit.OK(t, err)
	kit.Destroy(t, variables...)
	for words, layer := range layers {
		kit.Refused(t, d, func(s *ops.Scope) { layer.Forward(s.In(ops.Training), parallel.Shard(s, [1][1][1][4]float32{})) }, words)
	}
	err = kit.Try(t, d, func(s *ops.Scope) { nn.Dropout(0.5).Forward(s, kit.Scalar(s, 1)) })
	kit.Error(t, err, tensor.FailedPrecondition, "ops.Training")

	rest := kit.Must(nn.Without(variables, "b", "d.bias", "a", "c"))
	kit.Equal(t, []any{len(rest), rest[0].Name()}, []any{4, "d.weight"})
	_, err = nn.Without(variables, "d.run")
	kit.Error(t, err, tensor.NotFound, `"d.run"`)
}

func firstRow(s *ops.Scope, x ops.Handle) ops.Handle { return ops.Sum(s, x, 1) }
