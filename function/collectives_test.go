package function_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// layerGradients takes rows and then weights, and returns the gradients of those.
func layerGradients(s scope, in handles) handles {
	_, gradients := autodiff.Accumulate(s, 1, func(s scope, _ int) ops.Handle {
		x := in[0]
		for _, weight := range in[1:] {
			x = ops.Tanh(s, ops.MatMul(s, x, weight))
		}
		return parallel.Sum(s, x)
	}, in[1:]...)
	return gradients
}

// layersOf returns the arguments of layerGradients, for five layers.
func layersOf(s scope, width int) handles {
	in := handles{ops.RandomUniform(s, parallel.Shard(s, kit.Must(tensor.Zeros(tensor.Float32, 3, width))))}
	for range 5 {
		in = append(in, ops.Scale(s, ops.RandomUniform(s, ops.Fill(s, tensor.Float32, 0, width, width)), 1/float64(width)))
	}
	return in
}

// Two weights of this width fill a bucket.
const bucketedWidth = 728

func TestLargeGradientsAreReducedInBucketsDuringTheBackwardPass(t *testing.T) {
	// W stands for the product that gives a weight's gradient, and R for each operand of an all-reduce.
	for width, want := range map[int]string{64: "W W W W W RRRRR", bucketedWidth: "W W RR W W RR W R"} {
		var got []string
		kit.Run(t, kit.Parallel(t, 2), func(s scope) {
			g := kit.Must(function.New("f", layerGradients).Graph(s, layersOf(s, width)...))
			for _, n := range g.Nodes() {
				switch {
				case n.Op.Name == "AllReduce" && g.Type(n.Operands[len(n.Operands)-1]).Len(1) > 1:
					got = append(got, strings.Repeat("R", len(slices.DeleteFunc(slices.Clone(n.Operands), func(v customdevice.Value) bool { return g.Type(v).Len(1) == 1 }))))
				case n.Op.Name == "MatMul" && g.Type(n.Results[0]).Shape()[0] == width:
					got = append(got, "W")
				}
			}
		}, ops.WithSeed(1, 0))
		kit.Equal(t, strings.Join(got, " "), want)
	}
}

func TestBucketsChangeNoBit(t *testing.T) {
	kit.SkipIfShort(t)
	f := function.New("f", layerGradients)
	for _, d := range []customdevice.Device{kit.Parallel(t, 3), kit.Over(t, kit.CPU(t, 0), kit.Failing(kit.CPU(t, 1), "none", nil), kit.CPU(t, 2))} {
		kit.Run(t, d, func(s scope) {
			in := layersOf(s, bucketedWidth)
			want := layerGradients(s, in)
			for i, got := range f.Call(s, in...) {
				if !kit.Must(got.Read(t.Context())).Equal(kit.Must(want[i].Read(t.Context()))) {
					t.Errorf("the gradient of layer %d differs", i)
				}
			}
		}, ops.WithSeed(1, 0))
	}
}
