package parallel_test

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

func roomyAndTight(t *testing.T) *parallel.Device {
	return kit.Over(t, kit.CPU(t, 0), kit.CPU(t, 1, cpu.WithMemoryLimit(kit.MiB)))
}

func TestTheDeviceThatCannotPayItsPartIsNamed(t *testing.T) {
	d, values := roomyAndTight(t), make([]float32, kit.MiB)
	for name, body := range map[string]func(*ops.Scope){
		"uploaded": func(s *ops.Scope) { ops.Const(s, values) },
		"computed": func(s *ops.Scope) { ops.Fill(s, tensor.Float32, 1, len(values)) },
		"copied":   func(s *ops.Scope) { parallel.Replicate(s, ops.Const(s.On(kit.CPU(t, 2)), values)) },
		"traced": func(s *ops.Scope) {
			inOneCall(func(s *ops.Scope, x ops.Handle) ops.Handle { return ops.BroadcastTo(s, x, len(values)) })(s, kit.Scalar(s, 1))
		},
	} {
		t.Run(name, func(t *testing.T) {
			kit.Error(t, kit.Try(t, d, body), tensor.ResourceExhausted, "on CPU:1", "4194304 bytes that 2 devices share")
		})
	}
}

func TestEachReplicaPaysForItsOwnValuesInACall(t *testing.T) {
	kit.Run(t, roomyAndTight(t), func(s *ops.Scope) {
		x := parallel.Pack(s, make([]float32, 2*kit.MiB), make([]float32, 4))
		largest := inOneCall(func(s *ops.Scope, x ops.Handle) ops.Handle { return ops.Max(s, ops.Softmax(s, x)) })(s, x)
		kit.Parts[float32](t, s, largest, 1.0/(2*kit.MiB), 0.25)
	})
}

func TestAStepThatCannotKeepAnOldValueBesideTheNewOneFails(t *testing.T) {
	for _, replicas := range []int{1, 2} {
		d := kit.Over(t, cpu.Devices(replicas, cpu.WithMemoryLimit(int64(10*kit.MiB/replicas)))...)
		a, b := kit.Variable(t, d, "a", make([]float32, kit.MiB)), kit.Variable(t, d, "b", make([]float32, kit.MiB))
		add := function.New("add", func(s *ops.Scope, _ []ops.Handle) []ops.Handle {
			a.AssignAdd(s, b.Read(s)) // b lives on, so its memory is not to be had
			return nil
		})
		var old ops.Handle
		kit.Run(t, d, func(s *ops.Scope) { old = s.Keep(a.Read(s)) })
		kit.Error(t, kit.Try(t, d, func(s *ops.Scope) { add.Call(s) }), tensor.ResourceExhausted)
		old.Release()
		kit.Run(t, d, func(s *ops.Scope) { add.Call(s) })
		kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, ops.Max(s, a.Read(s)), float32(0)) })
	}
}

// baton carries a signal from the op Pass on one replica to that on another.
var baton chan struct{}

var registerPass = sync.OnceValue(func() error {
	return customdevice.Register(customdevice.OpDef{
		Name: "Pass", Operands: 1, Attrs: map[string]customdevice.AttrKind{"replica": customdevice.AttrInt},
		Shape: func(_ customdevice.Attrs, in []customdevice.Type) ([]customdevice.Type, error) { return in, nil },
		Kernel: func(_ context.Context, site customdevice.Site, attrs customdevice.Attrs, in, out []*tensor.Tensor) error {
			copy(out[0].Bytes(), in[0].Bytes())
			switch {
			case site.Replica != attrs.Int("replica"):
			case site.Replica == 0:
				baton <- struct{}{}
			default:
				<-baton
			}
			return nil
		},
	})
})

func TestARegisteredOpMayWaitForAnotherReplicasLaterOne(t *testing.T) {
	kit.OK(t, registerPass())
	pass := func(replica int) func(*ops.Scope, ops.Handle) ops.Handle {
		return func(s *ops.Scope, x ops.Handle) ops.Handle {
			return ops.Apply(s, "Pass", customdevice.Attrs{"replica": replica}, x)
		}
	}
	run := func(name string, body func(*testing.T, *ops.Scope)) {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				baton = make(chan struct{})
				d := unionOf(t, 2)
				kit.Run(t, d, func(s *ops.Scope) { body(t, s) })
				stillShares(t, d)
			})
		})
	}
	send, receive := pass(0), pass(1)
	run("in one call", func(t *testing.T, s *ops.Scope) {
		both := inOneCall(func(s *ops.Scope, x ops.Handle) ops.Handle { return receive(s, send(s, x)) })
		kit.Is(t, both(s, kit.Scalar(s, 3)), float32(3))
	})
	for _, work := range unitedWork {
		around := func(send, receive func(*ops.Scope, ops.Handle) ops.Handle) func(*testing.T, *ops.Scope) {
			return func(t *testing.T, s *ops.Scope) {
				want := work.do(s, sharedOnes(s))
				got := receive(s, work.do(s, send(s, sharedOnes(s))))
				kit.Is(t, ops.Max(s, ops.Abs(s, ops.Sub(s, got, want))), float32(0))
			}
		}
		if !work.collective {
			run("around "+work.name, around(send, receive))
			run("in calls around "+work.name, around(inOneCall(send), inOneCall(receive)))
		}
	}
}

func TestReplicasStillShareAfterARegisteredOpThatWaitsForNothing(t *testing.T) {
	kit.OK(t, registerPass())
	synctest.Test(t, func(t *testing.T) {
		d := kit.Over(t, cpu.Devices(4, cpu.WithMemoryLimit(2*kit.MiB))...)
		kit.Run(t, d, func(s *ops.Scope) {
			ops.Apply(s, "Pass", customdevice.Attrs{"replica": -1}, kit.Scalar(s, 1))
			kit.Is(t, ops.Max(s, ops.Fill(s, tensor.Float32, 1, kit.MiB)), float32(1)) // which no device could hold alone
		})
	})
}
