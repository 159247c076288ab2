package testutil

import (
	"context"
	"errors"
	"slices"
	"time"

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
		other, err := openAnother(ctx, open)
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

var errStillOpening = errors.New("open is waiting, perhaps for the first device to be closed")

// openAnother gives up on an open that waits, and closes the device if it comes later.
func openAnother(ctx context.Context, open func() (customdevice.Device, error)) (*customdevice.Fallback, error) {
	type outcome struct {
		device *customdevice.Fallback
		err    error
	}
	opened, abandoned := make(chan outcome), make(chan struct{})
	go func() {
		d, err := openGuarded(open)
		select {
		case opened <- outcome{d, err}:
		case <-abandoned:
			if err == nil {
				_ = d.Close() // the rule on Close judges that
			}
		}
	}()
	progressed(ctx)
	defer progressed(ctx)
	select {
	case o := <-opened:
		return o.device, o.err
	case <-time.After(patience / 2):
		close(abandoned)
		return nil, errStillOpening
	}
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
