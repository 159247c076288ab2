package nn_test

import (
	"context"
	"fmt"
	"strings"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// centred takes each feature's mean over the whole batch away, and scales what is left.
type centred struct{ gain *variable.Variable }

func newCentred(b *nn.Builder, features int) nn.Layer {
	return centred{b.Parameter("centred.gain", nn.Constant(2), features)}
}

func (c centred) Forward(s *ops.Scope, x ops.Handle) ops.Handle {
	return ops.Mul(s, ops.Sub(s, x, parallel.Mean(s, x, 0)), c.gain.Read(s))
}

func Example() {
	ctx, device := context.Background(), cpu.New(0)
	model, variables, err := nn.Build(ctx, device, 0, func(b *nn.Builder) nn.Layer {
		return nn.Sequential{newCentred(b, 2), nn.ReLU()}
	})
	if err != nil {
		panic(err)
	}
	fmt.Println(variables[0])
	fmt.Println(ops.Eval(ctx, device, func(s *ops.Scope) ops.Handle {
		return model.Forward(s, parallel.Shard(s, [][]float32{{1, 5}, {3, 1}}))
	}))
	// Output:
	// mirrored variable "centred.gain", float32[2] on CPU:0
	// [[0, 4], [2, 0]] <nil>
}

func ExampleLoad() {
	ctx, device, folder := context.Background(), cpu.New(0), "../variable/testdata/pytorch/sharded"
	define := func(b *nn.Builder) nn.Layer {
		return nn.Sequential{nn.NewDense(b, "body", 2, 2), nn.NewDense(b, "classifier", 2, 3)}
	}
	model, variables, err := nn.Load(ctx, device, 0, folder, define,
		variable.WithRenaming(func(stored string) string { return strings.Replace(stored, "embed.", "body.", 1) }),
		variable.WithMissingAllowed(func(name string) bool { return strings.HasPrefix(name, "classifier.") }),
		variable.WithOthersIgnored())
	if err != nil {
		panic(err)
	}
	fmt.Println(len(variables))
	fmt.Println(ops.Eval(ctx, device, model.(nn.Sequential)[0].(*nn.Dense).Weight.Read))
	// Output:
	// 4
	// [[1, 2], [3, 4]] <nil>
}

func ExampleGenerate() {
	// This model needs no state: after each token, the likeliest is the next in a circle of five.
	decoder := func(*nn.Builder, int) nn.Func {
		return func(s *ops.Scope, tokens ops.Handle) ops.Handle {
			logits := ops.Const(s, [][]float32{{0, 1, 0, 0, 0}, {0, 0, 1, 0, 0}, {0, 0, 0, 1, 0}, {0, 0, 0, 0, 1}, {1, 0, 0, 0, 0}})
			return ops.Gather(s, logits, 0, tokens)
		}
	}
	fmt.Println(nn.Generate(context.Background(), cpu.New(0), []int64{1, 2}, 100, decoder, nn.WithStopTokens(1)))
	// Output: [3 4 0 1] <nil>
}

func ExampleAdapters_Merge() {
	ctx := context.Background()
	var adapters *nn.Adapters
	_, variables, err := nn.Build(ctx, cpu.New(0), 0, func(b *nn.Builder) nn.Layer {
		adapters = b.Adapters()
		layer := nn.NewDense(b.Frozen(tensor.Float32), "layer", 8, 8)
		layer.AddLoRA(b, 2, 4) // a rank of 2 and an alpha of 4
		return layer
	})
	if err != nil {
		panic(err)
	}
	// Train here, and then:
	weights, err := adapters.Merge(ctx, variables)
	fmt.Println(len(variables), len(weights), err)
	// Output: 4 2 <nil>
}
