package gputest

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/optest"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

const f32, f64 = tensor.Float32, tensor.Float64

// Cases returns work that is large enough for tiles, blocks and trees. Each is worth running both eagerly and traced.
func Cases() []Case {
	return slices.Concat(productCases(), convolutionCases(), poolCases(), reductionCases(), rowCases(), channelNormCases(),
		attentionCases(), indexCases(), otherCases())
}

func productCases() (cases []Case) {
	for _, size := range [][3]int{{1, 300, 70}, {70, 33, 9}, {65, 1025, 67}, {257, 40, 130}, {1700, 20, 1650}, {20, 5300, 20}, {2, 40000, 3}} {
		rows, depth, columns := size[0], size[1], size[2]
		cases = append(cases, differentiated(fmt.Sprint("dense", size), func(s scope, in handles) ops.Handle {
			return ops.ReLU(s, ops.Add(s, ops.MatMul(s, in[0], ops.Transpose(s, in[1], 1, 0)), in[2]))
		}, singles(rows, depth), singles(columns, depth), singles(columns)))
	}
	product := func(s scope, in handles) ops.Handle { return ops.MatMul(s, in[0], in[1]) }
	return append(cases,
		differentiated("product of float64", product, reals(f64, 70, 1100), reals(f64, 1100, 33)),
		differentiated("batches that broadcast", product, singles(3, 1, 20, 17), singles(4, 17, 33)),
		differentiated("one matrix for a batch", product, singles(3, 20, 17), singles(17, 33)),
		differentiated("a weight of bfloat16", func(s scope, in handles) ops.Handle {
			return ops.Apply(s, catalog.Own("WideningMatMul"), customdevice.Attrs{"transpose_b": false}, in...)
		}, singles(20, 170), reals(tensor.BFloat16, 170, 33)),
		differentiated("products of heads", func(s scope, in handles) ops.Handle {
			return ops.MatMul(s, ops.Transpose(s, in[0], 0, 2, 1, 3), ops.Transpose(s, ops.Slice(s, in[0], 1, 1, 20), 0, 2, 3, 1))
		}, singles(2, 21, 3, 18)),
		Case{"products that underflow to -0", []optest.Operand{scaled(1e-30, 20, 21), scaled(1e-30, 21, 22)}, one(product)},
	)
}

func one(f func(s scope, in handles) ops.Handle) func(scope, handles) handles {
	return func(s scope, in handles) handles { return handles{f(s, in)} }
}

func scaled(factor float64, shape ...int) optest.Operand {
	return optest.Operand{DType: f32, Shape: shape, Values: func(random *rand.Rand, dtype tensor.DType) uint64 {
		return optest.FromFloat(dtype, factor*random.NormFloat64())
	}}
}

func convolutionCases() []Case {
	convolution := func(name string, images, filters optest.Operand, options ...ops.WindowOption) Case {
		return differentiated(name, func(s scope, in handles) ops.Handle {
			return ops.ReLU(s, ops.Add(s, ops.Conv2D(s, in[0], in[1], options...), in[2]))
		}, images, filters, reals(images.DType, filters.Shape[0]))
	}
	padded, strided := ops.WithPadding(1), ops.WithStride(2)
	return []Case{
		convolution("a first layer", singles(11, 28, 28, 1), singles(16, 1, 3, 3), padded),
		convolution("Winograd's method", singles(9, 13, 14, 16), singles(32, 16, 3, 3), padded),
		convolution("Winograd's method on many squares", singles(10, 64, 62, 16), singles(16, 16, 3, 3)),
		convolution("deep windows", singles(2, 7, 7, 130), singles(120, 130, 3, 3), padded),
		convolution("rows that are cut", singles(1, 3, 9, 210), singles(5, 210, 2, 5)),
		convolution("strides", singles(3, 15, 14, 5), singles(20, 5, 5, 3), ops.WithPadding(2, 1), ops.WithStride(3, 2)),
		convolution("strides past the window", singles(3, 15, 14, 5), singles(20, 5, 1, 1), strided),
		convolution("dilation", singles(3, 19, 20, 4), singles(6, 4, 3, 3), ops.WithPadding(2), ops.WithDilation(2, 3), ops.WithStride(3, 2)),
		convolution("dilation and stride alike", singles(3, 19, 20, 4), singles(6, 4, 3, 2), ops.WithDilation(4, 2), strided),
		convolution("groups", singles(3, 9, 9, 12), singles(18, 4, 3, 3), padded, ops.WithGroups(3)),
		convolution("depthwise", singles(3, 40, 40, 48), singles(48, 1, 3, 3), padded, ops.WithGroups(48)),
		convolution("pointwise", singles(3, 70, 70, 8), singles(24, 8, 1, 1)),
		convolution("pointwise and wide", singles(3, 20, 20, 130), singles(140, 130, 1, 1)),
		convolution("patches", singles(2, 90, 1500, 1), singles(2, 1, 3, 3), padded),
		convolution("many images", singles(1100, 4, 4, 2), singles(3, 2, 3, 3), padded),
		convolution("a convolution of float64", reals(f64, 3, 9, 9, 16), reals(f64, 20, 16, 3, 3), padded),
		differentiated("a transposed convolution", func(s scope, in handles) ops.Handle {
			return ops.ConvTranspose2D(s, in[0], in[1], padded, strided, ops.WithOutputPadding(1))
		}, singles(2, 7, 7, 6), singles(6, 5, 3, 3)),
	}
}

func poolCases() (cases []Case) {
	for name, pool := range map[string]func(scope, ops.Handle, int, int, ...ops.WindowOption) ops.Handle{"max": ops.MaxPool2D, "average": ops.AveragePool2D} {
		add := func(kind string, images optest.Operand, size int, options ...ops.WindowOption) {
			cases = append(cases, differentiated(name+" pooling"+kind, func(s scope, in handles) ops.Handle {
				return pool(s, ops.ReLU(s, in[0]), size, size, options...)
			}, images))
		}
		add("", singles(3, 14, 14, 19), 2)
		add(" that overlaps", singles(2, 11, 12, 5), 3, ops.WithStride(1), ops.WithPadding(1))
		add(" in patches", singles(1, 9, 1500, 2), 3, ops.WithStride(1))
		add(" of large windows", singles(1, 90, 90, 1), 50, ops.WithStride(1))
	}
	return cases
}

func reductionCases() (cases []Case) {
	for _, r := range []struct{ shape, axes []int }{
		{[]int{1000, 10}, []int{1}}, {[]int{1000, 10}, []int{0}}, {[]int{7, 700}, []int{1}}, {[]int{300, 300}, []int{0}},
		{[]int{3, 70001}, []int{1}}, {[]int{20000, 7}, []int{0}}, {[]int{5, 9, 3, 11, 4}, []int{0, 1, 3}}, {[]int{4300001}, nil},
	} {
		cases = append(cases, Case{fmt.Sprint("reductions", r), []optest.Operand{singles(r.shape...)}, func(s scope, in handles) handles {
			return handles{ops.Sum(s, in[0], r.axes...), ops.Max(s, in[0], r.axes...), ops.ArgMax(s, in[0], -1), ops.CumSum(s, in[0], 0)}
		}})
	}
	return append(cases, Case{"sorting", []optest.Operand{singles(3, 1000, 2), below(50, 5000)}, func(s scope, in handles) handles {
		return handles{ops.ArgSort(s, in[0], 1, ops.Descending), ops.ArgSort(s, in[1], 0, ops.Ascending)}
	}})
}

func rowCases() (cases []Case) {
	for _, size := range [][2]int{{300, 10}, {5, 777}, {3, 5001}} {
		rows, width := size[0], size[1]
		x, vector, labels := singles(rows, width), singles(width), below(width, rows)
		cases = append(cases,
			differentiated(fmt.Sprint("softmax", size), func(s scope, in handles) ops.Handle {
				return ops.Add(s, ops.Softmax(s, in[0]), ops.LogSoftmax(s, in[0]))
			}, x),
			differentiated(fmt.Sprint("cross-entropy", size), func(s scope, in handles) ops.Handle { return ops.CrossEntropy(s, in[0], in[1]) }, x, labels),
			differentiated(fmt.Sprint("norms", size), func(s scope, in handles) ops.Handle {
				return ops.RMSNorm(s, ops.LayerNorm(s, in[0], in[1], in[2], 1e-5), in[1], 1e-6)
			}, x, vector, vector),
			differentiated(fmt.Sprint("a linear loss", size), func(s scope, in handles) ops.Handle {
				return ops.LinearCrossEntropy(s, in[0], in[1], in[2])
			}, singles(rows, 24), singles(width, 24), labels))
	}
	norms := func(s scope, in handles) ops.Handle {
		return ops.Add(s, ops.RMSNorm(s, in[0], in[1], 0), ops.LayerNorm(s, in[0], in[1], in[1], 0))
	}
	return append(cases,
		differentiated("norms of many rows", norms, singles(17000, 3), singles(3)),
		differentiated("norms of huge rows", norms, scaled(1e30, 4, 50), singles(50)),
		differentiated("norms of tiny rows", norms, scaled(1e-30, 4, 50), singles(50)))
}

func channelNormCases() (cases []Case) {
	for _, x := range []optest.Operand{singles(9, 70, 70, 6), singles(2, 5, 5, 32), reals(f64, 3, 40, 40, 10)} {
		channels := reals(x.DType, x.Shape[3])
		for _, groups := range []int{0, x.Shape[3]} {
			cases = append(cases, differentiated(fmt.Sprint("a norm of channels", x.DType, x.Shape, groups), func(s scope, in handles) ops.Handle {
				moments := ops.ApplyN(s, 2, catalog.Own("ChannelMoments"), customdevice.Attrs{"per_example": groups > 0}, in[0])
				attrs := customdevice.Attrs{"groups": groups, "activation": "Relu6"}
				return ops.Apply(s, catalog.Own("ChannelNorm"), attrs, in[0], in[1], in[2], moments[0], moments[1])
			}, x, channels, channels))
		}
	}
	return cases
}

func attentionCases() []Case {
	attention := func(name string, q, k optest.Operand, valueSize int, options ...ops.AttentionOption) Case {
		v := reals(k.DType, k.Shape[0], k.Shape[1], k.Shape[2], valueSize)
		return differentiated(name, func(s scope, in handles) ops.Handle { return ops.Attention(s, in[0], in[1], in[2], options...) }, q, k, v)
	}
	masked := func(name string, mask func(s scope, keys ops.Handle) ops.Handle) Case {
		return differentiated(name, func(s scope, in handles) ops.Handle {
			keys := ops.Cast(s, ops.Iota(s, 250), f32)
			return ops.Attention(s, in[0], in[1], in[1], ops.WithMask(mask(s, keys)))
		}, singles(2, 250, 1, 8), singles(2, 250, 1, 8))
	}
	causal := ops.WithCausalMask()
	return []Case{
		attention("causal attention", singles(2, 210, 4, 20), singles(2, 210, 2, 20), 20, causal),
		attention("attention with dropout", singles(1, 70, 3, 9), singles(1, 130, 1, 9), 33, ops.WithDropout(0.3)),
		attention("wide heads", singles(1, 70, 1, 150), singles(1, 100, 1, 150), 130),
		attention("a long sequence", singles(1, 800, 4, 4), singles(1, 800, 1, 4), 4, causal),
		attention("attention of float64", reals(f64, 1, 110, 2, 9), reals(f64, 1, 110, 1, 9), 70, causal),
		masked("a sliding window", func(s scope, keys ops.Handle) ops.Handle {
			return ops.Less(s, ops.Abs(s, ops.Sub(s, keys, ops.ExpandDims(s, keys, -1))), ops.Scalar(s, keys, 40))
		}),
		masked("terms for padded keys", func(s scope, keys ops.Handle) ops.Handle {
			return ops.Where(s, ops.Less(s, keys, ops.Scalar(s, keys, 13)), ops.Scalar(s, keys, math.Inf(-1)), ops.Sin(s, keys))
		}),
	}
}

func indexCases() []Case {
	lookUp := func(s scope, in handles) ops.Handle { return ops.Gather(s, in[0], 1, in[1]) }
	return []Case{
		differentiated("a look-up", lookUp, singles(2, 100, 9), below(100, 30, 100)),
		differentiated("a look-up in rounds", lookUp, singles(1, 3000, 2), below(3000, 140000)),
		differentiated("elements", func(s scope, in handles) ops.Handle {
			return ops.ScatterElements(s, in[0], 1, in[1], ops.GatherElements(s, in[0], 1, in[1]))
		}, singles(3, 20, 4), below(20, 2, 500, 3)),
	}
}

func otherCases() []Case {
	return []Case{
		differentiated("rotation", func(s scope, in handles) ops.Handle { return ops.Rotate(s, in[0], in[1], in[2]) },
			singles(2, 9, 3, 8), singles(9, 1, 4), singles(9, 1, 4)),
		differentiated("a transpose", func(s scope, in handles) ops.Handle { return ops.Transpose(s, in[0], 2, 0, 3, 1) }, singles(2, 70, 3, 45)),
		differentiated("many axes", func(s scope, in handles) ops.Handle {
			return ops.Mul(s, ops.Transpose(s, in[0], 7, 6, 5, 4, 3, 2, 1, 0), in[1])
		}, singles(2, 3, 2, 3, 2, 3, 2, 3), singles(3, 1, 3, 1, 3, 1, 3, 1)),
		differentiated("a chain of casts", func(s scope, in handles) ops.Handle {
			whole := ops.Cast(s, ops.Cast(s, ops.Scale(s, in[0], 50), tensor.Int8), f64)
			narrow := ops.Cast(s, ops.Cast(s, ops.Tanh(s, whole), tensor.Float16), f32)
			return ops.Where(s, ops.Less(s, narrow, in[1]), ops.GELU(s, in[0]), ops.Mul(s, narrow, in[1]))
		}, singles(3, 2000), singles(2000)),
		{"checks", []optest.Operand{singles(5000)}, func(s scope, in handles) handles {
			positions, flags := ops.Cast(s, ops.Iota(s, 5000), f32), handles{}
			for _, pole := range []float64{-1, 0, 255, 256, 2047, 2048, 4999} {
				flags = append(flags, ops.AllFinite(s, in[0], ops.Div(s, in[0], ops.Sub(s, positions, ops.Scalar(s, positions, pole)))))
			}
			return flags
		}},
		{"random values", []optest.Operand{singles(1001), reals(f64, 1001)}, func(s scope, in handles) handles {
			return handles{ops.RandomUniform(s, in[0]), ops.RandomNormal(s, in[0]), ops.RandomUniform(s, in[1]), ops.RandomNormal(s, in[1])}
		}},
	}
}
