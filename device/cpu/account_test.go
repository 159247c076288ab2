package cpu_test

import (
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

func kept(t *testing.T, d customdevice.Device, value func(scope) ops.Handle) (h ops.Handle) {
	t.Helper()
	kit.Run(t, d, func(s scope) { h = s.Keep(value(s)) })
	t.Cleanup(h.Release)
	return h
}

func inUseOn(devices ...*cpu.Device) (bytes []int64) {
	for _, d := range devices {
		bytes = append(bytes, d.Memory().InUse)
	}
	return bytes
}

// isWithinLimit allows for a few pages that are partly in use, and so cannot go back to the system.
func isWithinLimit(m cpu.MemoryStats) bool {
	return m.InUse+m.Pooled <= m.Limit+int64(8*os.Getpagesize())
}

func TestASharedBufferIsChargedInEqualParts(t *testing.T) {
	a, b, c, wrapped := kit.CPU(t, 0), kit.CPU(t, 1), kit.CPU(t, 2), kit.CPU(t, 3)
	traced := function.New("ones", func(s scope, in handles) handles { return handles{ops.BroadcastTo(s, in[0], large/4)} })
	for name, value := range map[string]func(scope) ops.Handle{
		"computed": func(s scope) ops.Handle { return ones(s, large) },
		"uploaded": func(s scope) ops.Handle { return ops.Const(s, make([]float32, large/4)) },
		"traced":   func(s scope) ops.Handle { return traced.Call(s, kit.Scalar(s, 1))[0] },
	} {
		for _, arrangement := range []struct {
			devices []customdevice.Device
			want    []int64
		}{
			{[]customdevice.Device{a, b}, []int64{large / 2, large / 2, 0, 0}},
			{[]customdevice.Device{a, b, c}, []int64{large/3 + 1, large/3 + 1, large / 3, 0}},
			{[]customdevice.Device{a, b, a, c}, []int64{large / 2, large / 4, large / 4, 0}},
			{[]customdevice.Device{a, kit.Failing(wrapped, "none", nil), c}, []int64{large / 2, 0, large / 2, large}},
		} {
			h := kept(t, kit.Over(t, arrangement.devices...), value)
			if got := inUseOn(a, b, c, wrapped); !slices.Equal(got, arrangement.want) {
				t.Errorf("a value that is %s takes %v, want %v", name, got, arrangement.want)
			}
			h.Release()
			kit.Equal(t, inUseOn(a, b, c, wrapped), []int64{0, 0, 0, 0})
		}
	}
}

func TestNoDevicePaysForABufferThatOneCannot(t *testing.T) {
	rich, poor := kit.CPU(t, 0), kit.CPU(t, 1, cpu.WithMemoryLimit(large))
	d := kit.Over(t, rich, poor)
	kit.Error(t, kit.Try(t, d, func(s scope) { ones(s, 3*large) }), tensor.ResourceExhausted, "limit of 131072")
	kit.Equal(t, inUseOn(rich, poor), []int64{0, 0})
	kept(t, d, func(s scope) ops.Handle { return ones(s, 2*large) })
	kit.Equal(t, inUseOn(rich, poor), []int64{large, large})
}

func TestASharedBufferOutlivesTheCloseOfAnyOneDevice(t *testing.T) {
	for closed := range 2 {
		devices := []*cpu.Device{kit.CPU(t, 0), kit.CPU(t, 1)}
		d, open := kit.Over(t, devices[0], devices[1]), devices[1-closed]
		part := kept(t, d, func(s scope) ops.Handle { return parallel.Unpack(s, ones(s, 16*large))[1-closed] })
		kit.Equal(t, inUseOn(devices...), []int64{8 * large, 8 * large})
		kit.OK(t, devices[closed].Close())
		kit.Error(t, kit.Try(t, d, func(s scope) { ones(s, large) }), tensor.FailedPrecondition, "closed")
		kit.Run(t, open, func(s scope) { kit.Equal(t, uniformValue(t, read(t, ops.Neg(s, part))), -1) })
		part.Release()
		kit.Equal(t, devices[closed].Memory(), cpu.MemoryStats{Limit: open.Memory().Limit})
	}
}

func TestOwnAndSharedMemoryTogetherStayWithinTheLimit(t *testing.T) {
	const limit = 16 * large
	a, b, c := kit.CPU(t, 0, cpu.WithMemoryLimit(limit)), kit.CPU(t, 1, cpu.WithMemoryLimit(limit)), kit.CPU(t, 2, cpu.WithMemoryLimit(limit))
	devices := []customdevice.Device{a, b, kit.Over(t, a, b), kit.Over(t, a, b, c), kit.Over(t, a, a), kit.Over(t, c, b, b)}
	rng, refused := rand.New(rand.NewPCG(1, 2)), 0
	var held handles
	for turn := range kit.Size(400, 60) {
		err := kit.Try(t, devices[rng.IntN(len(devices))], func(s scope) { held = append(held, s.Keep(ones(s, large/2+4*rng.IntN(3*large)))) })
		if err != nil {
			kit.Error(t, err, tensor.ResourceExhausted)
			refused++
		}
		held = slices.DeleteFunc(held, func(h ops.Handle) bool {
			drop := rng.IntN(3) == 0
			if drop {
				h.Release()
			}
			return drop
		})
		for _, d := range []*cpu.Device{a, b, c} {
			if m := d.Memory(); !isWithinLimit(m) {
				t.Fatalf("after turn %d, %v holds %+v", turn, d.Name(), m)
			}
		}
	}
	for _, h := range held {
		h.Release()
	}
	if refused == 0 {
		t.Error("the limit was never met")
	}
}

// A server multiplies a few rows of ones by a transposed weight, which is then worth keeping packed.
type server struct {
	device customdevice.Device
	weight *variable.Variable
	body   function.Body
}

const servedRows, servedInputs, servedOutputs = 12, 256, large / 4 / 256

func newServer(t *testing.T, d customdevice.Device, traced bool) *server {
	v := &server{device: d, weight: filledVariable(t, d, "weight", 1, servedOutputs, servedInputs)}
	v.body = func(s scope, in handles) handles {
		return handles{ops.MatMul(s, in[0], v.weight.Read(s), ops.TransposeB)}
	}
	if traced {
		f := function.New("serve", v.body)
		v.body = func(s scope, in handles) handles { return f.Call(s, in...) }
	}
	return v
}

// serve checks several results against the number that is to fill the weight.
func (v *server) serve(t *testing.T, calls int, weight float32) {
	t.Helper()
	rows := kit.Must(tensor.New(slices.Repeat([]float32{1}, servedRows*servedInputs), servedRows, servedInputs))
	for range calls {
		kit.Run(t, v.device, func(s scope) {
			result := parallel.AllGather(s, v.body(s, handles{parallel.Shard(s, rows)})[0])
			kit.Equal(t, uniformValue(t, read(t, result)), weight*servedInputs)
		})
	}
}

// pack serves until the weight has a copy.
func (v *server) pack(t *testing.T, weight float32) {
	t.Helper()
	v.serve(t, 2, weight)
	before := memoryOf(v.device)
	v.serve(t, 3, weight)
	if after := memoryOf(v.device); after.InUse != before.InUse || after.Pooled < large {
		t.Errorf("the memory went from %+v to %+v, which shows no packed copy", before, after)
	}
}

func forEachServer(t *testing.T, limit int64, test func(*testing.T, *server)) {
	for name, replicas := range map[string]int{"alone": 1, "in a union": 2} {
		for way, traced := range map[string]bool{"eager": false, "traced": true} {
			t.Run(way+", "+name, func(t *testing.T) {
				test(t, newServer(t, newDevice(t, replicas, cpu.WithMemoryLimit(limit/int64(replicas))), traced))
			})
		}
	}
}

func TestAPackedCopyIsNeverStale(t *testing.T) {
	forEachServer(t, 64*large, func(t *testing.T, v *server) {
		v.pack(t, 1)
		inPlace := function.New("update", func(s scope, _ handles) handles { increment(s, v.weight); return nil })
		kit.Run(t, v.device, func(s scope) { inPlace.Call(s) })
		v.pack(t, 2)
		for range 2 { // the second value takes the block that was packed
			kit.Run(t, v.device, func(s scope) { v.weight.Assign(s, ops.Fill(s, tensor.Float32, 3, servedOutputs, servedInputs)) })
		}
		v.pack(t, 3)
	})
}

func TestAPackedCopyGivesWayToABuffer(t *testing.T) {
	forEachServer(t, 8*large, func(t *testing.T, v *server) {
		v.pack(t, 1)
		kit.Run(t, v.device, func(s scope) { ones(s, 7*large) })
		kept(t, v.device, func(s scope) ops.Handle { return ones(s, 6*large) })
		v.serve(t, 4, 1) // with no room for a copy
		if m := memoryOf(v.device); m.InUse != 7*large || !isWithinLimit(m) {
			t.Errorf("the devices hold %+v", m)
		}
	})
}

func TestAPackedCopyServesOnlyTheShapeThatItWasMadeAs(t *testing.T) {
	d := newDevice(t, 1)
	weight := kept(t, d, func(s scope) ops.Handle { return ops.Cast(s, ops.Iota(s, large/4), tensor.Float32) })
	results := map[int]*tensor.Tensor{}
	for _, depth := range []int{256, 128, 256, 256, 128, 256} {
		got := kit.Must(ops.Eval(t.Context(), d, func(s scope) ops.Handle {
			return ops.MatMul(s, ops.Fill(s, tensor.Float32, 1, servedRows, depth), ops.Reshape(s, weight, -1, depth), ops.TransposeB)
		}))
		if results[depth] == nil {
			results[depth] = got
		}
		kit.Equal(t, got, results[depth])
	}
}
