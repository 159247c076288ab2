package cpu_test

import (
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"unsafe"
	"weak"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/internal/machine"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

const mib = kit.MiB

func ones(s *ops.Scope, bytes int) ops.Handle { return ops.Fill(s, tensor.Float32, 1, bytes/4) }

// callOf returns an op that runs the nodes on one input, and gives the last one's result.
func callOf(input customdevice.Type, nodes ...customdevice.Node) (*customdevice.Graph, customdevice.Attrs) {
	g := kit.Must(customdevice.NewGraph("test", 1, []customdevice.Type{input}, nodes, []customdevice.Value{customdevice.Value(len(nodes))}))
	return g, customdevice.Attrs{"graph": g}
}

func node(name string, attrs customdevice.Attrs, operands ...customdevice.Value) customdevice.Node {
	return customdevice.Node{Op: customdevice.Op{Name: name, Attrs: attrs}, Operands: operands}
}

func TestTheLimitBoundsTheProcess(t *testing.T) {
	const limit = 256 * mib
	inTurn := func(body func(s *ops.Scope, size int)) func(*testing.T, customdevice.Device) {
		return func(t *testing.T, d customdevice.Device) {
			for _, size := range []int{40, 70, 50, 110, 60, 90, 110, 80, 100} {
				kit.Run(t, d, func(s *ops.Scope) { body(s, size*mib) })
			}
		}
	}
	for name, work := range map[string]func(*testing.T, customdevice.Device){
		"large": inTurn(func(s *ops.Scope, size int) { ops.Neg(s, ones(s, size)) }),
		"scratch": inTurn(func(s *ops.Scope, size int) {
			ones(s, 250*mib).Release()
			images := ops.Fill(s, tensor.Float32, 1, 1, size/4/1024/16, 1024, 16)
			ops.Apply(s, "AveragePool2D", customdevice.Attrs{"size": []int{3, 3}, "stride": []int{3, 3}, "padding": []int{1, 1}}, images)
			ops.Sum(s, ops.Reshape(s, images, 2, size/16, 2), 0, 2)
		}),
		"calls": inTurn(func(s *ops.Scope, size int) {
			x := ones(s, size)
			_, attrs := callOf(x.Type(), node("Neg", nil, 0), node("AllFinite", nil, 1))
			ops.Apply(s, customdevice.OpCall, attrs, x)
		}),
		"small and middling": func(t *testing.T, d customdevice.Device) {
			for _, size := range []int{12 << 10, 20 << 10, 100 << 10, 3 * mib, 30 << 10, 700 << 10, 50 * mib} {
				kit.Run(t, d, func(s *ops.Scope) {
					for range 225 * mib / size {
						ones(s, size)
					}
				})
			}
		},
		"holes": func(t *testing.T, d customdevice.Device) {
			kit.Run(t, d, func(s *ops.Scope) {
				var small []ops.Handle
				for range 240 * 16 {
					small = append(small, ones(s, 64<<10))
				}
				for i, h := range small {
					if i%8 != 0 {
						h.Release()
					}
				}
				ones(s, 200*mib)
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			kit.Alone(t, func() {
				kit.GrowsAtMost(t, limit+limit/3, func() { work(t, kit.CPU(t, 0, cpu.WithMemoryLimit(limit))) })
			})
		})
	}
	t.Run("two devices", func(t *testing.T) {
		kit.Alone(t, func() {
			d := kit.Over(t, cpu.Devices(2, cpu.WithMemoryLimit(limit/2))...)
			kit.GrowsAtMost(t, limit+limit/3, func() { inTurn(func(s *ops.Scope, size int) { ops.Neg(s, ones(s, size/2)) })(t, d) })
		})
	})
}

func TestCloseReturnsIdleMemoryAndFreeTheRest(t *testing.T) {
	kit.Alone(t, func() {
		d, before := kit.CPU(t, 0), kit.Resident()
		var kept ops.Handle
		kit.Run(t, d, func(s *ops.Scope) {
			ones(s, 64*mib)
			kept = s.Keep(ones(s, 32*mib))
		})
		kit.OK(t, d.Close())
		closed := kit.Resident() - before
		kept.Release()
		if released := kit.Resident() - before; closed < 30*mib || closed > 42*mib || released > 10*mib {
			t.Errorf("%d MiB were left after Close, and %d after the last release", closed/mib, released/mib)
		}
	})
}

func TestDevicesThatAreDroppedDoNotPileUp(t *testing.T) {
	kit.Alone(t, func() {
		kit.GrowsAtMost(t, 160*mib, func() {
			for range 12 {
				kit.Run(t, cpu.New(0), func(s *ops.Scope) {
					ones(s, 16*mib)
					s.Keep(ones(s, 16*mib))
				})
			}
		})
	})
}

func TestUlimitGivesErrorsAndNoAbort(t *testing.T) {
	kit.UnderUlimits(t, 300*mib, func(t *testing.T) {
		for _, d := range []*cpu.Device{cpu.New(0), cpu.New(1, cpu.WithMemoryLimit(1<<40))} {
			kit.Error(t, kit.Try(t, d, func(s *ops.Scope) { ones(s, 400*mib) }), tensor.ResourceExhausted)
			kit.Error(t, kit.Try(t, d, func(s *ops.Scope) {
				for range 20 {
					ones(s, 30*mib)
				}
			}), tensor.ResourceExhausted)
			kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, ops.Max(s, ones(s, 100*mib)), float32(1)) })
			kit.OK(t, d.Close())
		}
		var copies []*tensor.Tensor
		kit.Error(t, ops.Run(t.Context(), cpu.New(0), func(s *ops.Scope) error {
			for x := ones(s, 30*mib); len(copies) < 20; {
				read, err := x.Read(t.Context())
				if err != nil {
					return err
				}
				copies = append(copies, read)
			}
			return nil
		}), tensor.ResourceExhausted)
	})
}

func TestASmallJobRunsUnderATightUlimit(t *testing.T) {
	kit.UnderUlimits(t, 60*mib, func(t *testing.T) {
		kit.Run(t, cpu.New(0), func(s *ops.Scope) { kit.Is(t, ops.Max(s, ops.Neg(s, ones(s, 8*mib))), float32(-1)) })
	})
}

func TestScratchPastUlimitIsResourceExhausted(t *testing.T) {
	kit.UnderUlimits(t, 200*mib, func(t *testing.T) {
		d := cpu.New(0, cpu.WithMemoryLimit(1<<40))
		kit.Run(t, d, func(s *ops.Scope) { ones(s, 4096) })
		size := int(machine.Room()) / 5 * 4 / mib * mib
		// Summing the first axis leaves half of the elements, for the others to be summed.
		err := kit.Try(t, d, func(s *ops.Scope) {
			ops.Sum(s, ops.Fill(s, tensor.Float32, 1, 2, 2, 2, 2, 2, size/128), 0, 2, 4)
		})
		kit.Equal(t, tensor.CodeOf(err), tensor.ResourceExhausted)
		kit.Error(t, err, tensor.ResourceExhausted, "scratch")
	})
}

// Blocks are split, joined and returned around the values that are held, by several steps at once.
func TestValuesSurviveWhileTheMemoryAroundThemChanges(t *testing.T) {
	d := kit.CPU(t, 0, cpu.WithMemoryLimit(12*mib))
	for seed := range uint64(3) {
		t.Run("", func(t *testing.T) {
			t.Parallel()
			random := rand.New(rand.NewPCG(seed, 0))
			var held [7]ops.Handle
			var reads [len(held)]*tensor.Tensor
			for i := range 400 {
				slot, length := random.IntN(len(held)), 1+random.IntN(1<<random.IntN(18))
				if !held[slot].IsZero() {
					kit.Equal(t, kit.Must(held[slot].Read(t.Context())).Equal(reads[slot]), true)
					held[slot].Release()
				}
				kit.Run(t, d, func(s *ops.Scope) {
					held[slot] = s.Keep(ops.Reshape(s, ops.Fill(s, tensor.Int32, float64(i+1), length), 1, length))
				})
				reads[slot] = kit.Must(held[slot].Read(t.Context()))
				kit.Equal(t, slices.Equal(kit.Must(tensor.View[int32](reads[slot])), slices.Repeat([]int32{int32(i + 1)}, length)), true)
				kit.Equal(t, uintptr(unsafe.Pointer(&reads[slot].Bytes()[0]))%64, 0)
			}
			for _, h := range held {
				h.Release()
			}
		})
	}
}

func TestTheDeviceKeepsNoGraphOrConstantAlive(t *testing.T) {
	d := kit.CPU(t, 0)
	var constant weak.Pointer[tensor.Tensor]
	kit.Run(t, d, func(s *ops.Scope) {
		x := ones(s, 4096)
		g, attrs := callOf(x.Type(),
			node(customdevice.OpConst, customdevice.Attrs{"value": kit.Must(tensor.Zeros(tensor.Float32, 1024))}),
			node("Add", nil, 0, 1), node("AllFinite", nil, 1, 2))
		constant = weak.Make(g.Nodes()[0].Op.Attrs.Tensor("value"))
		kit.Is(t, ops.Apply(s, customdevice.OpCall, attrs, x), true)
	})
	kit.Eventually(t, "the constant is collected", func() bool {
		runtime.GC()
		return constant.Value() == nil
	})
}

func TestAFullDeviceNeedsLittleScratch(t *testing.T) {
	const limit = 64 * mib
	floats := func(s *ops.Scope, shape ...int) ops.Handle { return ops.Fill(s, tensor.Float32, 1, shape...) }
	gradient := func(s *ops.Scope, name string, attrs customdevice.Attrs, operands ...ops.Handle) {
		attrs["stride"], attrs["padding"] = []int{1, 1}, []int{1, 1}
		ops.Apply(s, name, attrs, operands...)
	}
	for name, body := range map[string]func(s *ops.Scope){
		"convolution": func(s *ops.Scope) {
			ops.Conv2D(s, floats(s, 1, 896, 1024, 16), floats(s, 1, 16, 3, 3), ops.WithPadding(1))
		},
		"convolution of one row": func(s *ops.Scope) {
			ops.Conv2D(s, floats(s, 1, 1, 896*1024, 16), floats(s, 1, 16, 3, 3), ops.WithPadding(1))
		},
		"gradient of the images": func(s *ops.Scope) {
			gradient(s, "Conv2DInputGradient", customdevice.Attrs{}, floats(s, 1, 896, 1024, 16), floats(s, 16, 1, 3, 3), floats(s, 1, 896, 1024, 1))
		},
		"gradient of the filters": func(s *ops.Scope) {
			gradient(s, "Conv2DFilterGradient", customdevice.Attrs{}, floats(s, 1, 1024, 1024, 7), floats(s, 1, 1024, 1024, 7), floats(s, 7, 7, 3, 3))
		},
		"gradient of large filters": func(s *ops.Scope) {
			floats(s, 12*mib)
			gradient(s, "Conv2DFilterGradient", customdevice.Attrs{}, floats(s, 8, 2, 2, 320), floats(s, 8, 2, 2, 320), floats(s, 320, 320, 3, 3))
		},
		"pooling": func(s *ops.Scope) {
			ops.AveragePool2D(s, floats(s, 1, 896, 1024, 16), 4, 4, ops.WithPadding(1))
		},
		"softmax": func(s *ops.Scope) { ops.Softmax(s, floats(s, 1, 7*mib+mib/2)) },
		"cross-entropy": func(s *ops.Scope) {
			ops.CrossEntropy(s, floats(s, 1, 15*mib), ops.Fill(s, tensor.Int32, 0, 1))
		},
		"gather": func(s *ops.Scope) { ops.Gather(s, floats(s, 2), 0, ops.Fill(s, tensor.Int32, 0, 7*mib)) },
		"scatter": func(s *ops.Scope) {
			ops.ScatterAdd(s, floats(s, 2), 0, ops.Fill(s, tensor.Int32, 0, 7*mib), floats(s, 7*mib))
		},
		"sum over axes that lie apart": func(s *ops.Scope) { ops.Sum(s, floats(s, 2, 15<<10, 512), 0, 2) },
	} {
		t.Run(name, func(t *testing.T) {
			kit.Alone(t, func() {
				kit.GrowsAtMost(t, limit+limit/3, func() { kit.Run(t, kit.CPU(t, 0, cpu.WithMemoryLimit(limit)), body) })
			})
		})
	}
}
