package testutil

import (
	"context"
	"errors"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// severalDevices is the least number in which a device has a peer that is not next in a ring.
const severalDevices = 3

// withOthers calls check with d and further devices from open, which it then closes. If open gives none that can work
// beside d, check gets d twice.
func withOthers(ctx context.Context, d customdevice.Device, open func() (customdevice.Device, error), check func([]customdevice.Device) error) error {
	devices := []customdevice.Device{d}
	var opened []*customdevice.Fallback
	defer func() {
		for _, other := range opened {
			_ = other.Close() // the rule on Close judges that
		}
	}()
	for len(devices) < severalDevices {
		other, err := openGuarded(open)
		if err != nil || slices.Contains(devices, other.Unwrap()) {
			break
		}
		opened = append(opened, other)
		if !canMeet(ctx, d, other.Unwrap()) {
			break
		}
		devices = append(devices, other.Unwrap())
	}
	if len(devices) == 1 {
		devices = append(devices, d)
	}
	if err := check(devices); err != nil {
		return err
	}
	for _, other := range opened {
		if err := trackersErr(other); err != nil {
			return brokenRule{freeRule, err}
		}
	}
	return nil
}

// openGuarded takes a panic for a refusal, since a test's open often has no other way to fail.
func openGuarded(open func() (customdevice.Device, error)) (_ *customdevice.Fallback, err error) {
	defer guard.Recover(&err)
	d, err := open()
	if err != nil {
		return nil, err
	}
	return customdevice.NewFallback(d)
}

// canMeet is false for devices that a parallel device refuses to combine, such as remote ones of two clusters.
func canMeet(ctx context.Context, d, other customdevice.Device) bool {
	err := beside(d, []customdevice.Device{other}, func(pd *parallel.Device) error { return checkStillWorks(ctx, pd) })
	return !errors.Is(err, tensor.InvalidArgument)
}
