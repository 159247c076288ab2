// Package logging wraps a device to keep a record of what it is asked to do, so that a test can prove what ran where.
package logging

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/lockstep/lockstep/customdevice"
)

const defaultCapacity = 10_000

// A Device forwards every call to the device that it wraps, and records it. It shares that device's buffers, so
// ops.Copy moves values between the two for free. Closing it closes that device.
type Device struct {
	customdevice.Device
	name     customdevice.Name
	queued   bool
	capacity int

	mu      sync.Mutex
	entries []Entry // a ring, once full
	total   int
}

// An Option configures a Device.
type Option func(*Device)

// WithName gives the device a name of its own, in place of the wrapped device's.
func WithName(name customdevice.Name) Option { return func(d *Device) { d.name = name } }

// WithCapacity sets how many of the newest entries are kept. The default is 10,000.
func WithCapacity(entries int) Option { return func(d *Device) { d.capacity = max(entries, 0) } }

// New wraps a device.
func New(device customdevice.Device, options ...Option) *Device {
	d := &Device{capacity: defaultCapacity}
	d.Device = customdevice.Intercept(device, d.intercept)
	d.name = d.Device.Name()
	if queueing, ok := customdevice.Find[customdevice.Queueing](d.Device); ok {
		d.queued = queueing.Queues()
	}
	for _, option := range options {
		if option != nil {
			option(d)
		}
	}
	return d
}

// Name implements [customdevice.Device].
func (d *Device) Name() customdevice.Name { return d.name }

// Unwrap returns the wrapped device.
func (d *Device) Unwrap() customdevice.Device { return customdevice.Unwrap(d.Device) }

// Record returns the kept entries, in the order in which their calls returned. The slices and maps inside them
// must not be changed.
func (d *Device) Record() []Entry {
	d.mu.Lock()
	defer d.mu.Unlock()
	oldest := d.total % max(len(d.entries), 1)
	return slices.Concat(d.entries[oldest:], d.entries[:oldest])
}

// Dropped returns how many entries have made room for newer ones.
func (d *Device) Dropped() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.total - len(d.entries)
}

// Reset empties the record.
func (d *Device) Reset() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.entries, d.total = nil, 0
}

func (d *Device) intercept(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
	if call.Method == customdevice.MethodFree || call.Method == customdevice.MethodWait && !d.queued {
		return next(ctx, call)
	}
	start := time.Now()
	results, err := next(ctx, call)
	if call.Op.Name == customdevice.OpTransfer && errors.Is(err, customdevice.ErrDeclined) {
		return results, err // the upload that follows is the copy
	}
	e := entryOf(call)
	e.Start, e.Duration, e.Err = start, time.Since(start), err
	e.Queued = d.queued && (e.Kind == CopyIn || e.Kind == Op)
	d.add(e)
	return results, err
}

func (d *Device) add(e Entry) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.entries) < d.capacity {
		d.entries = append(d.entries, e)
	} else if d.capacity > 0 {
		d.entries[d.total%d.capacity] = e
	}
	d.total++
}
