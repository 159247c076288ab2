package kernel

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/tensor"
)

// tallying returns the active set with inner loops that compute nothing, and only report how much they were given.
func tallying(report func(work int)) *instructionSet {
	set := *active
	for op := range definitions {
		set.loops[op][tensor.Float32] = func(_, _, _, _ *byte, n, _ int) { report(n) }
	}
	t := tiler{vector: set.tilers[tensor.Float32].vector}
	for i := range set.tilers[tensor.Float32].wide {
		t.narrow = append(t.narrow, func(job *tileJob) { report((i + 1) * job.tiles * job.segments * job.depth * t.vector / 4) })
		t.wide = append(t.wide, func(job *tileJob) { report((i + 1) * job.tiles * job.segments * job.depth * t.vector / 2) })
	}
	t.lanewise = [2][]tileLoop{t.narrow, t.wide}
	set.tilers[tensor.Float32] = t
	for kind := range columnKinds {
		set.columns[kind] = func(job *columnJob) { report(job.rows * job.width) }
	}
	set.poolers = []pooler{{lanes: 1}}
	for kind := range poolKinds {
		set.poolers[0].loops[kind] = func(job *poolJob) { report(job.pixels * job.tapCount * job.channels) }
	}
	return &set
}

func TestALongDrawStopsWhenCancelled(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	out := guarded(t, tensor.Float32, 1<<16)
	before := out.Clone()
	if err := Random(ctx, out, guarded(t, tensor.Uint64, 3), 0, true); !errors.Is(err, context.Canceled) || !out.Equal(before) {
		t.Errorf("it drew on, and returned %v", err)
	}
}

func TestKernelsStopSoonAfterACancellationWithinOneExample(t *testing.T) {
	zeros := func(dtype tensor.DType, shape ...int) *tensor.Tensor {
		x := guarded(t, dtype, shape...)
		clear(x.Bytes())
		return x
	}
	of := func(shape ...int) *tensor.Tensor { return zeros(tensor.Float32, shape...) }
	image, result, chosen := of(1, 256, 256, 32), of(1, 256, 256, 32), zeros(tensor.Int32, 1, 256, 256, 32)
	shallow, deep, nans := of(32, 32, 5, 5), of(32, 32, 9, 9), of(32, 32, 5, 5)
	Fill(nans.Bytes(), []byte{0xff})
	line, pooledLine, along := of(1, 1, 1<<16, 32), of(1, 1, 1<<16, 32), Window{Size: [2]int{1, 1001}, Stride: [2]int{1, 1}, Padding: [2]int{0, 500}}
	tall, wide, labels := of(1<<16, 32), of(32, 1<<16), zeros(tensor.Int32, 1<<16)
	type ctx = context.Context
	for name, kernel := range map[string]func(ctx) error{
		"convolution":      func(ctx ctx) error { return Conv2D(ctx, result, image, shallow, same(5), Epilogue{}) },
		"deep convolution": func(ctx ctx) error { return Conv2D(ctx, result, image, deep, same(9), Epilogue{}) },
		"with NaNs":        func(ctx ctx) error { return Conv2D(ctx, result, image, nans, same(5), Epilogue{}) },
		"input gradient":   func(ctx ctx) error { return Conv2DInputGradient(ctx, image, result, shallow, same(5)) },
		"filter gradient":  func(ctx ctx) error { return Conv2DFilterGradient(ctx, shallow, result, image, same(5)) },
		"Winograd's":       func(ctx ctx) error { return Conv2D(ctx, result, image, of(32, 32, 3, 3), same(3), Epilogue{}) },
		"Winograd's, back": func(ctx ctx) error { return Conv2DFilterGradient(ctx, of(32, 32, 3, 3), result, image, same(3)) },
		"depthwise":        func(ctx ctx) error { return Conv2D(ctx, result, image, of(32, 1, 5, 5), same(5), Epilogue{}) },
		"moments": func(ctx ctx) error {
			return ChannelMoments(ctx, zeros(tensor.Float64, 32), zeros(tensor.Float64, 32), image)
		},
		"tall product": func(ctx ctx) error { return matMul(ctx, of(1<<16, 32), tall, of(32, 32), false, false, Epilogue{}) },
		"deep product": func(ctx ctx) error { return matMul(ctx, of(32, 32), wide, tall, false, false, Epilogue{}) },
		"wide product": func(ctx ctx) error { return matMul(ctx, of(32, 1<<16), of(32, 32), wide, false, false, Epilogue{}) },

		"max pool":              func(ctx ctx) error { return MaxPool2D(ctx, result, chosen, image, same(15)) },
		"max pool gradient":     func(ctx ctx) error { return MaxPool2DGradient(ctx, image, result, chosen, same(15)) },
		"average pool":          func(ctx ctx) error { return AveragePool2D(ctx, result, image, same(15)) },
		"average pool gradient": func(ctx ctx) error { return AveragePool2DGradient(ctx, image, result, same(15)) },
		"pool of one row":       func(ctx ctx) error { return AveragePool2D(ctx, pooledLine, line, along) },

		"sum":           func(ctx ctx) error { return Reduce(ctx, Add, of(), tall, []bool{true, true}) },
		"sums of rows":  func(ctx ctx) error { return Reduce(ctx, Add, of(1<<16), tall, []bool{false, true}) },
		"softmax":       func(ctx ctx) error { return Softmax(ctx, of(1<<16, 32), tall, false) },
		"cross-entropy": func(ctx ctx) error { return CrossEntropy(ctx, of(1<<16), tall, labels) },
		"scatter":       func(ctx ctx) error { return ScatterAdd(ctx, of(1, 32), of(1, 32), labels, tall, 0) },
		"elementwise":   func(ctx ctx) error { return Elementwise(ctx, Exp, result, image) },
		"broadcast":     func(ctx ctx) error { return Elementwise(ctx, Add, of(1024, 1024), of(1024, 1), of(1024)) },
	} {
		t.Run(name, func(t *testing.T) {
			defer func(before *instructionSet) { active = before }(active)
			var all, done atomic.Int64
			active = tallying(func(work int) { all.Add(int64(work)) })
			if err := kernel(t.Context()); err != nil {
				t.Fatal(err)
			}
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			active = tallying(func(work int) {
				if done.Add(int64(work)) > all.Load()/10 {
					cancel()
				}
			})
			if err := kernel(ctx); !errors.Is(err, context.Canceled) || done.Load() > all.Load()/6 {
				t.Errorf("cancelled after a tenth of %d, it did %d and returned %v", all.Load(), done.Load(), err)
			}
		})
	}
}
