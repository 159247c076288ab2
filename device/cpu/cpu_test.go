package cpu_test

import (
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/internal/machine"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func TestAllocatingPastTheLimitIsResourceExhausted(t *testing.T) {
	d := kit.CPU(t, 0, cpu.WithMemoryLimit(1<<20))
	half := func(s *ops.Scope) ops.Handle { return ops.Fill(s, tensor.Uint8, 0, 1<<19) }
	kit.Error(t, kit.Try(t, d, func(s *ops.Scope) { half(s); half(s); half(s) }), tensor.ResourceExhausted, "1048576")
	kit.Run(t, d, func(s *ops.Scope) { half(s).Release(); half(s); half(s) })
}

func TestTheDefaultLimitsFitTheMachine(t *testing.T) {
	var total int64
	for _, d := range cpu.Devices(5) {
		total += d.(*cpu.Device).Memory().Limit
	}
	if total > machine.Memory() {
		t.Errorf("the limits add up to %d of %d bytes", total, machine.Memory())
	}
	kit.Error(t, kit.Try(t, cpu.New(0), func(s *ops.Scope) { ops.Fill(s, tensor.Float32, 0, 1<<25, 1<<25) }), tensor.ResourceExhausted)
}

func TestSteadyStepsReuseTheirMemory(t *testing.T) {
	d := kit.CPU(t, 0)
	step := func(s *ops.Scope) { ops.Exp(s, ops.Reshape(s, ops.Fill(s, tensor.Float32, 1, 1024), 32, 32)) }
	for range 5 {
		kit.Run(t, d, step)
		kit.Equal(t, d.Memory().Pooled, 2*4096)
	}
}

func TestThePoolDoesNotHoardSizesThatAreNoLongerUsed(t *testing.T) {
	d := kit.CPU(t, 0)
	const largest = 16 << 20
	for size := 1 << 20; size <= largest; size += 1 << 19 {
		kit.Run(t, d, func(s *ops.Scope) { ops.Fill(s, tensor.Uint8, 0, size) })
	}
	if pooled := d.Memory().Pooled; pooled > 2*largest {
		t.Errorf("%d bytes are pooled", pooled)
	}
}

func TestFreedAndForeignBuffersAreRefused(t *testing.T) {
	d, site := kit.CPU(t, 0), customdevice.Site{}
	b := kit.Must(d.Upload(t.Context(), site, tensor.Scalar(1.0)))
	_, err := cpu.New(1).Download(t.Context(), site, b)
	kit.Error(t, err, tensor.InvalidArgument, "another device")
	d.Free(b)
	d.Free(b)
	_, err = d.Download(t.Context(), site, b)
	kit.Error(t, err, tensor.FailedPrecondition, "freed")
}
