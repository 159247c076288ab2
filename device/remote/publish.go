package remote

import (
	"cmp"
	"context"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/client"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/ops"
)

// Publish keeps a copy of x under a name on the worker of the scope's device, where any of its clients can read it. That
// is the only way in which clients see each other's values. It stays until it is replaced or withdrawn.
func Publish(s *ops.Scope, name string, x ops.Handle) {
	if err := client.CheckRemote(cmp.Or(s.Device(), x.Device())); err != nil {
		s.Fail(wire.OpPublish, err)
	}
	ops.ApplyN(s, 0, wire.OpPublish, customdevice.Attrs{"name": name}, x)
}

// Published returns the value that an earlier step has published on the worker of the scope's device.
func Published(s *ops.Scope, name string) ops.Handle {
	t, err := client.PublishedType(s.Context(), s.Device(), name)
	if err != nil {
		return s.Fail(wire.OpPublished, err)
	}
	return ops.Apply(s, wire.OpPublished, customdevice.Attrs{"name": name, "dtype": t.DType, "shape": []int(t.Shape())})
}

// Withdraw frees what is published under a name on the device's worker.
func Withdraw(ctx context.Context, device customdevice.Device, name string) error {
	return client.Withdraw(cmp.Or(ctx, context.Background()), device, name)
}
