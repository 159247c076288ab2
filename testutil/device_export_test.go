package testutil

import (
	"context"

	"github.com/lockstep/lockstep/customdevice"
)

// CheckLateReplicas is TestDevice with only its rule on late replicas.
func CheckLateReplicas(ctx context.Context, open func() (customdevice.Device, error)) error {
	return watched(ctx, func(ctx context.Context) error { return lateRule(open).apply(ctx, open) })
}
