package remote_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

// stuckAt returns a device whose calls of the op last until their context ends.
func stuckAt(op string) device {
	return testutil.Inject(cpu.New(9), testutil.AtEvery(op), func(ctx context.Context, _ customdevice.Call, _ customdevice.Next) ([]customdevice.Buffer, error) {
		<-ctx.Done()
		return nil, ctx.Err()
	})
}

// The replicas hear of a cancellation one by one, so some first hear that a peer has given up.
func TestAnInterruptedStepReturnsItsContextsErrorAndNotAPeersEcho(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *network) {
		replicas := n.connect([]*host{n.start("a"), n.start("b")}).Replicas(16)
		d := kit.Over(t, append(replicas, cpu.New(0), cpu.New(1), stuckAt("AllReduce"))...)
		for round := range kit.Size(200, 20) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			stepCtx := []context.Context{ctx, t.Context()}[round%2]
			err := ops.Run(stepCtx, d, func(s scope) error {
				_, err := parallel.Sum(s, parallel.DeviceIndex(s)).Read(ctx)
				return err
			})
			if !errors.Is(err, context.DeadlineExceeded) || tensor.CodeOf(err) != tensor.DeadlineExceeded {
				t.Errorf("round %d: got %v (%v), want the deadline's error", round, err, tensor.CodeOf(err))
			}
		}
	})
}

func TestACallWhoseContextEndsFailsItsStepWithThatCause(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *network) {
		d := n.connect([]*host{n.serve("a", stuckAt("Upload"))}).Replicas(1)[0]
		stepCtx, step := customdevice.NewStep(t.Context())
		defer step.End()
		site := step.NewLane()
		defer d.Free(kit.Must(d.Upload(stepCtx, site, tensor.Scalar(1.0))))
		ctx, cancel := context.WithTimeout(stepCtx, time.Second)
		defer cancel()
		kit.Equal(t, errors.Is(d.Wait(ctx, site), context.DeadlineExceeded), true)
		kit.Equal(t, tensor.CodeOf(step.Err()), tensor.DeadlineExceeded)
	})
}
