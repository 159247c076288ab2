package onnx_test

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/gpu/gputest"
	"github.com/lockstep/lockstep/internal/optest"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/onnx"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

type forward = func(s *ops.Scope, x ops.Handle) ops.Handle

func residual(layers ...nn.Layer) nn.Layer {
	return nn.Func(func(s *ops.Scope, x ops.Handle) ops.Handle { return ops.Add(s, x, nn.Sequential(layers).Forward(s, x)) })
}

// present is true for the positions of x that are no padding. Those lie anywhere.
func present(s *ops.Scope, x ops.Handle) ops.Handle {
	return ops.Greater(s, ops.Sum(s, x, -1), ops.Scalar(s, x, -0.5))
}

// goModels take [examples, 6, 8].
var goModels = map[string]func(b *nn.Builder) forward{
	"transformer": func(b *nn.Builder) forward {
		positions := nn.NewEmbedding(b, "positions", 6, 8)
		return nn.Sequential{
			nn.Func(func(s *ops.Scope, x ops.Handle) ops.Handle { return ops.ArgMax(s, x, -1) }), nn.NewEmbedding(b, "tokens", 8, 8),
			nn.Func(func(s *ops.Scope, x ops.Handle) ops.Handle {
				return ops.Add(s, x, positions.Forward(s, ops.Iota(s, x.Dim(1))))
			}), nn.Dropout(0.5),
			residual(nn.NewLayerNorm(b, "norm1", 8), nn.NewCausalAttention(b, "attention", 8, 2)),
			residual(nn.NewLayerNorm(b, "norm2", 8), nn.NewDense(b, "up", 8, 16), nn.GELU(), nn.NewDense(b, "down", 16, 8)),
		}.Forward
	},
	"llama": func(b *nn.Builder) forward {
		norm, attention := nn.NewRMSNorm(b, "norm", 8, 1e-5), nn.NewGroupedAttention(b.Frozen(tensor.Float16), "attention", 8, 4, 2, 4)
		attention.Rotary, attention.Causal = nn.NewRotary(4, 100), true
		for _, projection := range []*nn.Dense{attention.Query, attention.Key, attention.Value, attention.Out} {
			projection.AddLoRA(b, 2, 4)
		}
		return func(s *ops.Scope, x ops.Handle) ops.Handle {
			normal := norm.Forward(s, x)
			return ops.SiLU(s, attention.AttendWith(s, normal, normal, nn.WithPaddingMask(present(s, x))))
		}
	},
	"convnet": func(b *nn.Builder) forward {
		return nn.Sequential{
			nn.Func(func(s *ops.Scope, x ops.Handle) ops.Handle { return ops.ExpandDims(s, x, -1) }),
			nn.NewConv2D(b, "first", 1, 4, 3, ops.WithPadding(1)), nn.NewBatchNorm(b, "norm", 4), nn.ReLU6(), nn.MaxPool2D(2),
			nn.NewConvTranspose2D(b, "up", 4, 4, 3, ops.WithStride(2), ops.WithOutputPadding(1)), nn.NewGroupNorm(b, "groups", 2, 4), nn.LeakyReLU(0.1),
			nn.Func(func(s *ops.Scope, x ops.Handle) ops.Handle {
				return ops.ResizeNearest(s, ops.ResizeBilinear(s, x, 9, 7), 12, 10)
			}),
			nn.NewConv2D(b, "second", 4, 4, 3, ops.WithGroups(2), ops.WithDilation(2)), nn.AveragePool2D(2, ops.WithPadding(1)), nn.GlobalAveragePool(),
		}.Forward
	},
	"lstm": func(b *nn.Builder) forward {
		return nn.Sequential{nn.NewConv1D(b, "conv", 8, 4, 3), nn.NewLSTM(b, "lstm", 4, 3, nn.WithLayers(2), nn.WithBidirectional())}.Forward
	},
	"padded gru": func(b *nn.Builder) forward {
		gru := nn.NewGRU(b, "gru", 8, 3, nn.WithBidirectional())
		return func(s *ops.Scope, x ops.Handle) ops.Handle {
			y, last := gru.Run(s, x, present(s, x), nil)
			return ops.Concat(s, 1, ops.Reshape(s, y, x.Dim(0), -1), last[0].Hidden, last[1].Hidden)
		}
	},
	"the batch's size": func(*nn.Builder) forward {
		return func(s *ops.Scope, x ops.Handle) ops.Handle {
			n := x.Dim(0)
			places := ops.Cast(s, ops.Iota(s, 2*n+1), x.DType())
			return ops.Add(s, ops.Sub(s, ops.Reshape(s, x, 2*n, 24), ops.Mean(s, x)), ops.ExpandDims(s, ops.Slice(s, places, 0, 1, 2*n+1), 1))
		}
	},
	"other ops": func(*nn.Builder) forward {
		return func(s *ops.Scope, x ops.Handle) ops.Handle {
			values, _ := ops.TopK(s, ops.PadReflect(s, x, 2, 1, 1), 2, 8)
			rest := ops.Remainder(s, ops.Expm1(s, ops.Flip(s, x, 1)), ops.Scalar(s, x, 0.3))
			rest = ops.Add(s, rest, ops.Cast(s, ops.Floor(s, ops.Iota(s, 8)), x.DType()))
			spread := ops.ScatterAdd(s, ops.Triu(s, x, 1), 1, ops.Const(s, []int{2, 2}), ops.StridedSlice(s, ops.CumSum(s, x, 2), 1, 0, 6, 3))
			return ops.Stack(s, 1, values, rest, spread, ops.Log1p(s, ops.Abs(s, x)), ops.Trunc(s, ops.Scale(s, x, 3)), ops.LogSoftmax(s, ops.Clip(s, x, -0.5, 0.5)))
		}
	},
}

func programOf(f forward, variables ...*variable.Variable) onnx.Program {
	return onnx.Program{
		Forward:   func(s *ops.Scope, in []ops.Handle) []ops.Handle { return []ops.Handle{f(s, in[0])} },
		Variables: variables, Inputs: []onnx.Value{{Name: "x", DType: tensor.Float32, Shape: tensor.Shape{-1, 6, 8}}}, Outputs: []string{"y"},
	}
}

func TestExportedModelsGiveWhatTheirGoCodeDoes(t *testing.T) {
	for name, define := range goModels {
		t.Run(name, func(t *testing.T) {
			d, path := kit.Parallel(t, 2), filepath.Join(t.TempDir(), "model.onnx")
			f, variables, err := nn.Build(t.Context(), d, 1, define)
			kit.OK(t, err)
			defer kit.Destroy(t, variables...)
			kit.OK(t, onnx.Export(t.Context(), path, programOf(f, variables...)))
			for _, rows := range []int{1, 5} {
				x := random(9, rows, 6, 8)
				want := kit.Must(ops.Eval(t.Context(), d, func(s *ops.Scope) ops.Handle { return f(s.In(ops.Inference), ops.Const(s, x)) }))
				checkWritten(t, path, []*tensor.Tensor{x}, []*tensor.Tensor{want})
			}
			for fused, model := range map[string]string{"Attention": "transformer", "RMSNorm": "llama", "LSTM": "lstm"} {
				if name == model && opsOf(t, d, loaded(t, d, path), ops.Inference, random(9, 2, 6, 8))[fused] == 0 {
					t.Errorf("it comes back without %s", fused)
				}
			}
		})
	}
}

func TestEveryOpComesBackFromAFile(t *testing.T) {
	d, path := kit.CPU(t, 0), filepath.Join(t.TempDir(), "op.onnx")
	for _, op := range optest.All() {
		if record := catalog.Of(op.Name); record.Effect != catalog.Pure || record.Collective || record.CrossesDevices() || strings.Contains(op.Name, "Gradient") {
			continue
		}
		for _, c := range gputest.OpCases(op, tensor.Float32, tensor.Int64) {
			inputs := c.Inputs()
			var want []*tensor.Tensor
			forward := func(s *ops.Scope, in []ops.Handle) []ops.Handle { return c.Body(s, in)[:1] }
			err := kit.Try(t, d, func(s *ops.Scope) {
				var handles []ops.Handle
				for _, x := range inputs {
					handles = append(handles, ops.Const(s, x))
				}
				y, _ := forward(s, handles)[0].Read(t.Context())
				want = append(want, y)
			})
			if err != nil {
				continue
			}
			program := onnx.Program{Forward: forward, Outputs: []string{"y"}}
			for i, x := range inputs {
				program.Inputs = append(program.Inputs, onnx.Value{Name: fmt.Sprint("x", i), DType: x.DType(), Shape: x.Shape()})
			}
			if err := onnx.Export(t.Context(), path, program); op.Name == "Attention" && errors.Is(err, tensor.Unimplemented) {
				kit.Error(t, err, tensor.Unimplemented, "drops weights even in inference")
				continue
			} else if err != nil {
				t.Fatalf("%s: %v", c.Name, err)
			}
			got, err := call(t, d, loaded(t, d, path), mirrored, inputs...)
			if err = cmp.Or(err, agree(got, want, 1e-4, 1e-5)); err != nil {
				t.Errorf("%s: %v", c.Name, err)
			}
		}
	}
}

func TestExportRefusesWhatAFileCannotHold(t *testing.T) {
	d, path := kit.CPU(t, 0), filepath.Join(t.TempDir(), "model.onnx")
	v := kit.Variable(t, d, "v", float32(1))
	defer kit.Destroy(t, v)
	for words, p := range map[string]onnx.Program{
		"depends on the batch size": programOf(func(s *ops.Scope, x ops.Handle) ops.Handle { return ops.Scale(s, x, 1/float64(x.Dim(0))) }),
		"other ops for 13 examples": programOf(func(s *ops.Scope, x ops.Handle) ops.Handle {
			for range x.Dim(0) {
				x = ops.Tanh(s, x)
			}
			return x
		}),
		`assigns variable "v"`:   programOf(func(s *ops.Scope, x ops.Handle) ops.Handle { v.Assign(s, ops.Sum(s, x)); return x }, v),
		`"v" is not among those`: programOf(func(s *ops.Scope, x ops.Handle) ops.Handle { return ops.Mul(s, x, v.Read(s)) }, kit.Variable(t, d, "other", 1)),
		"draws random numbers":   programOf(ops.RandomUniform),
	} {
		kit.Error(t, onnx.Export(t.Context(), path, p), tensor.Unimplemented, words)
		kit.Destroy(t, slices.DeleteFunc(p.Variables, func(other *variable.Variable) bool { return other == v })...)
	}
	p := programOf(ops.Tanh)
	p.Outputs = []string{"x"}
	kit.Error(t, onnx.Export(t.Context(), path, p), tensor.InvalidArgument, "given twice")
	p.Inputs[0].Shape = tensor.Shape{-1, -1}
	kit.Error(t, onnx.Export(t.Context(), path, p), tensor.InvalidArgument, "every axis but that of the batch")
	_, err := os.Stat(path)
	kit.Error(t, err, fs.ErrNotExist)
}
