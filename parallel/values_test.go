package parallel_test

import (
	"strings"
	"testing"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

func TestAnyNonEmptyListOfDevicesWorks(t *testing.T) {
	for _, devices := range [][]customdevice.Device{nil, {cpu.New(0), nil}} {
		_, err := parallel.New(devices)
		kit.Error(t, err, tensor.InvalidArgument)
	}
	kit.Run(t, kit.Parallel(t, 1), func(s *ops.Scope) { kit.Is(t, ops.Neg(s, parallel.Pack(s, 1)), -1) })
	for _, twice := range []customdevice.Device{kit.CPU(t, 0), kit.Async(t, kit.CPU(t, 0))} {
		kit.Run(t, kit.Over(t, twice, twice), func(s *ops.Scope) {
			x := ops.Neg(s, parallel.Pack(s, 1, 2))
			kit.Parts(t, s, x, -1, -2)
			kit.Is(t, parallel.Sum(s, x), -3)
		})
	}
}

func TestAnOpRunsOncePerComponent(t *testing.T) {
	kit.Run(t, kit.Parallel(t, 2), func(s *ops.Scope) {
		x := parallel.Pack[float32](s, 3, -2)
		squared := ops.Mul(s, x, x)
		kit.Parts[float32](t, s, squared, 9, 4)
		parts := parallel.Unpack(s, squared)
		kit.Equal(t, []string{parts[0].Device().Name().Short(), parts[1].Device().Name().Short()}, []string{"CPU:0", "CPU:1"})
	})
}

func TestPackSharesWhatIsInPlaceAndPartsOutliveTheWhole(t *testing.T) {
	first, second := kit.CPU(t, 0), kit.CPU(t, 1)
	var kept ops.Handle
	kit.Run(t, kit.Over(t, first, second), func(s *ops.Scope) {
		m := ops.Const(s.On(first), kit.M)
		before := first.Memory().InUse
		whole := parallel.Pack(s, m, m)
		parts := parallel.Unpack(s, whole)
		kit.Equal(t, []int64{first.Memory().InUse, second.Memory().InUse}, []int64{before, before})
		m.Release()
		whole.Release()
		kit.Is(t, parts[1], kit.M)
		kept = s.Keep(parts[0])
		kit.Parts(t, s, parallel.Pack[any](s, kit.Must(tensor.From(kit.MM)), parts[0]), kit.MM, kit.M)
	})
	kit.Is(t, kept, kit.M)
	kept.Release()
}

func TestPackAndUnpackRefuseWhatDoesNotFit(t *testing.T) {
	d, plain := kit.Parallel(t, 2), kit.CPU(t, 2)
	kit.Refused(t, d, func(s *ops.Scope) { parallel.Pack(s, 1, 2, 3) }, "3 parts for 2 components")
	kit.Refused(t, d, func(s *ops.Scope) { parallel.Pack[any](s, 1, 2.5) }, "int64", "float64")
	kit.Refused(t, d, func(s *ops.Scope) { parallel.Pack[any](s, 1, parallel.Pack(s, 1, 2)) }, "per-device")
	kit.Refused(t, d, func(s *ops.Scope) { _ = parallel.Unpack(s, ops.Const(s.On(plain), 1))[1] }, "not on a parallel device")
	kit.Refused(t, plain, func(s *ops.Scope) { parallel.Pack(s, 1) }, "parallel.New")
}

func TestNothingIsBroadcastSilently(t *testing.T) {
	d, plain := kit.Parallel(t, 2), kit.CPU(t, 2)
	kit.Refused(t, d, func(s *ops.Scope) { ops.Neg(s, ops.Const(s.On(plain), 1)) }, "Replicate", "Shard", "Pack")
	kit.Run(t, d, func(s *ops.Scope) {
		three := ops.Add(s, ops.Const(s, 1), parallel.Replicate(s, ops.Const(s.On(plain), 2)))
		kit.Equal(t, three.Type().Kind, customdevice.Mirrored)
		kit.Parts(t, s, three, 3, 3)
		kit.Is(t, three, 3)
	})
}

func TestAPerDeviceValueCannotBeReadAsOne(t *testing.T) {
	d := kit.Parallel(t, 2)
	kit.Run(t, d, func(s *ops.Scope) {
		_, err := parallel.Pack(s, 1, 1).Read(t.Context())
		kit.Error(t, err, tensor.InvalidArgument, "Unpack", "AllGather")
	})
	kit.Refused(t, d, func(s *ops.Scope) { ops.Neg(s.On(kit.CPU(t, 2)), parallel.Pack(s, 1, 1)) }, "Unpack")
}

func TestScalarsOfAnyTypePack(t *testing.T) {
	kit.Run(t, kit.Parallel(t, 2), func(s *ops.Scope) {
		kit.Parts(t, s, parallel.Pack(s, true, false), true, false)
		kit.Parts[uint16](t, s, parallel.Pack(s, []uint16{1, 2}...), 1, 2)
		kit.Parts(t, s, parallel.Pack(s, tensor.NewBF16(1), tensor.NewBF16(2)), tensor.NewBF16(1), tensor.NewBF16(2))
		kit.Parts[int32](t, s, parallel.DeviceIndex(s), 0, 1)
	})
}

func TestShardSplitsInOrderWithLargerPartsFirst(t *testing.T) {
	rows := [][]int{{1}, {2}, {3}, {4}, {5}}
	kit.Run(t, kit.Parallel(t, 3), func(s *ops.Scope) { kit.Parts(t, s, parallel.Shard(s, rows), rows[:2], rows[2:4], rows[4:]) })
	kit.Run(t, kit.Parallel(t, 2), func(s *ops.Scope) { kit.Parts(t, s, parallel.Shard(s, []int{1}), []int{1}, []int{}) })
	for _, d := range []customdevice.Device{kit.CPU(t, 0), kit.Parallel(t, 7), kit.Over(t, kit.CPU(t, 0), kit.Parallel(t, 2))} {
		kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, parallel.AllGather(s, parallel.Shard(s, rows)), rows) })
		kit.Refused(t, d, func(s *ops.Scope) { parallel.Shard(s, 1) }, "scalar")
	}
}

func TestComponentsMayDifferInShapeAndRank(t *testing.T) {
	d := kit.Parallel(t, 2)
	kit.Run(t, d, func(s *ops.Scope) {
		x := parallel.Pack(s, []float32{1, 2}, []float32{5})
		kit.Equal(t, kit.Must(x.Shape()), tensor.Shape{-1})
		kit.Parts(t, s, ops.Scale(s, x, 2), []float32{2, 4}, []float32{10})

		mixed := ops.Neg(s, parallel.Pack[any](s, []int{1, 2}, 5))
		kit.Parts[any](t, s, mixed, []int{-1, -2}, -5)
		_, err := mixed.Shape()
		kit.Error(t, err, tensor.InvalidArgument, "[2]", "[]")
	})
	kit.Refused(t, d, func(s *ops.Scope) { ops.Reshape(s, parallel.Shard(s, []int{1, 2, 3}), 2) }, "replica 1")
}

func TestNestedDevicesActAsTheirLeaves(t *testing.T) {
	pd := kit.Parallel(t, 2)
	kit.Run(t, kit.Over(t, pd, kit.CPU(t, 2)), func(s *ops.Scope) {
		x := parallel.Pack[any](s, parallel.Pack(s.On(pd), 1, 2), 3)
		parts := parallel.Unpack(s, ops.Mul(s, x, parallel.Pack(s, 3, 3)))
		kit.Parts(t, s, parts[0], 3, 6)
		kit.Is(t, parts[1], 9)
		kit.Is(t, parallel.AllGather(s, parallel.DeviceIndex(s)), []int32{0, 1, 2})
	})
	kit.Run(t, kit.Over(t, pd, pd), func(s *ops.Scope) {
		kit.Is(t, parallel.Sum(s, parallel.Shard(s, []int{1, 10, 100, 1000})), 1111)
	})
}

func TestAParallelValuePrintsItsComponents(t *testing.T) {
	remote := kit.CPU(t, 0, cpu.WithName(customdevice.Name{Job: "worker", Task: 1, Type: "CPU"}))
	for want, d := range map[string]customdevice.Device{
		`{"CPU:0": 3, "CPU:1": 4} shape=[] type=float32`:                                                      kit.Parallel(t, 2),
		`{"PARALLEL:0": {"CPU:0": 3}, "CPU:1": 4}`:                                                            kit.Over(t, kit.Parallel(t, 1), kit.CPU(t, 1)),
		`{"/job:localhost/replica:0/task:0/device:CPU:0": 3, "/job:worker/replica:0/task:1/device:CPU:0": 4}`: kit.Over(t, kit.CPU(t, 0), remote),
	} {
		kit.Run(t, d, func(s *ops.Scope) {
			if got := parallel.Pack[float32](s, 3, 4).String(); !strings.HasPrefix(got, want) {
				t.Errorf("got %s, want %s", got, want)
			}
		})
	}
}

func TestAllReduceCombinesTheReplicas(t *testing.T) {
	kit.Run(t, kit.Parallel(t, 2), func(s *ops.Scope) {
		kit.Parts[float32](t, s, parallel.AllReduce(s, parallel.Pack[float32](s, 1, 2), collective.Sum), 3, 3)
		kit.Is(t, parallel.AllReduce(s, parallel.Pack[float32](s, -1.5, 3.5), collective.Sum), float32(2))
		x := parallel.Pack[float32](s, 7, 9)
		for reduction, want := range map[collective.Reduction]float32{collective.Product: 63, collective.Min: 7, collective.Max: 9, collective.Mean: 8} {
			kit.Parts(t, s, parallel.AllReduce(s, x, reduction), want, want)
		}
		kit.Parts[float32](t, s, parallel.Broadcast(s, x, 1), 9, 9)
	})
}

func TestCollectivesRefuseWhatWouldBeSilentlyWrong(t *testing.T) {
	d := kit.Parallel(t, 2)
	for _, d := range []customdevice.Device{d, kit.CPU(t, 0)} {
		kit.Refused(t, d, func(s *ops.Scope) { parallel.Sum(s, ops.Const(s, 1)) }, "Vary")
		kit.Refused(t, d, func(s *ops.Scope) { parallel.Mean(s, parallel.DeviceIndex(s)) }, "rounded")
		kit.Refused(t, d, func(s *ops.Scope) { parallel.Broadcast(s, parallel.DeviceIndex(s), 2) }, "root 2")
	}
	kit.Refused(t, d, func(s *ops.Scope) { parallel.AllReduce(s, parallel.Shard(s, []int{1, 2, 3}), collective.Sum) }, "<[2], [1]>")
	kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, parallel.Sum(s, parallel.Vary(s, ops.Const(s, 1))), 2) })
}

func TestMeanWeighsExamplesAndNotDevices(t *testing.T) {
	kit.Run(t, kit.Parallel(t, 2), func(s *ops.Scope) {
		kit.Is(t, parallel.Mean(s, parallel.Pack(s, []float32{1, 1, 1}, []float32{5})), float32(2))
		kit.Is(t, parallel.Mean(s, parallel.Shard(s, []float32{5})), float32(5))
	})
}
