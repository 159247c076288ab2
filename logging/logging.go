// Package logging wraps a device to show what it is asked to do: as a record that a test can check, as log lines,
// as a summary table, or as a timeline.
//
// Wrap a parallel device to see a program's ops once each. Wrap its components to see how long they take.
package logging

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/tensor"
)

const defaultCapacity = 10_000

// A Device forwards every call to the device that it wraps, and records it. It shares that device's buffers, so
// ops.Copy moves values between the two for free. Closing it closes that device.
type Device struct {
	customdevice.Device
	name     customdevice.Name
	queued   bool
	timed    bool // a call tells its timer of its nodes before it returns, if at all
	capacity int
	logger   *slog.Logger
	filters  []func(Entry) bool

	refuseCopiesOut, refuseInferred bool

	origin    time.Time
	recent    [recentSignatures]atomic.Pointer[signature]
	lastGraph atomic.Pointer[graphSignatures]

	mu     sync.Mutex
	notes  []note // a ring, once full
	total  int
	totals map[string]*Total
}

// An Option configures a Device.
type Option func(*settings)

type settings Device // so that no option can be applied to one that is in use

// WithName gives the device a name of its own, in place of the wrapped device's.
func WithName(name customdevice.Name) Option { return func(d *settings) { d.name = name } }

// WithCapacity sets how many of the newest entries are kept. The default is 10,000.
func WithCapacity(entries int) Option { return func(d *settings) { d.capacity = max(entries, 0) } }

// WithLogger also logs each entry, with its kind as the message: at level Info, or Error if the call failed.
func WithLogger(logger *slog.Logger) Option { return func(d *settings) { d.logger = logger } }

// WithFilter leaves the calls for which keep is false out of the record, the log and the summary. An entry must pass
// every filter. Calls to keep may overlap.
func WithFilter(keep func(Entry) bool) Option {
	return func(d *settings) {
		if keep != nil {
			d.filters = append(d.filters, keep)
		}
	}
}

// WithOnly is [WithFilter] for the entries that have one of the given names.
func WithOnly(names ...string) Option {
	names = slices.Clone(names)
	return WithFilter(func(e Entry) bool { return slices.Contains(names, e.Name) })
}

// WithoutCopiesOut refuses, as PermissionDenied, whatever would take a value off the device: a read, a copy to
// another device, an unpack, or an op that falls back to the host.
func WithoutCopiesOut() Option { return func(d *settings) { d.refuseCopiesOut = true } }

// WithoutInferredPlacement refuses, as PermissionDenied, an op that comes from a scope with no device, and so runs
// here only because its operands are here.
func WithoutInferredPlacement() Option { return func(d *settings) { d.refuseInferred = true } }

// New wraps a device.
func New(device customdevice.Device, options ...Option) *Device {
	d := &Device{capacity: defaultCapacity, origin: time.Now(), totals: map[string]*Total{}}
	d.Device = customdevice.Intercept(device, d.intercept, customdevice.WithWholeCalls())
	d.name = d.Device.Name()
	if queueing, ok := customdevice.Find[customdevice.Queueing](d.Device); ok {
		d.queued = queueing.Queues()
	}
	d.timed = !d.queued || driver.TimesCalls(device)
	option.Apply((*settings)(d), options)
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
	oldest := d.total % max(len(d.notes), 1)
	notes := slices.Concat(d.notes[oldest:], d.notes[:oldest])
	d.mu.Unlock()
	var entries []Entry
	for i := range notes {
		entries = append(entries, d.entryOf(&notes[i]))
	}
	return entries
}

// Dropped returns how many entries have made room for newer ones.
func (d *Device) Dropped() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.total - len(d.notes)
}

// Reset empties the record and the summary.
func (d *Device) Reset() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.notes, d.total = nil, 0
	clear(d.totals)
}

func (d *Device) intercept(ctx context.Context, call customdevice.Call, next customdevice.Next) (results []customdevice.Buffer, err error) {
	if call.Method == customdevice.MethodFree || call.Method == customdevice.MethodWait && !d.queued {
		return next(ctx, call)
	}
	if call.Op.Name == customdevice.OpCall && call.Op.Graph() != nil {
		return d.interceptCall(ctx, &call, next)
	}
	n := d.noteOf(&call)
	results, err = d.forward(ctx, &call, next)
	if call.Op.Name == customdevice.OpTransfer && errors.Is(err, customdevice.ErrDeclined) {
		return results, err // the upload that follows is the copy
	}
	n.duration, n.err = time.Since(d.origin)-n.start, err
	return undoIf(ctx, d.report(ctx, n), &call, next, results, err)
}

// undoIf fails a call that could not be reported, and frees its results.
func undoIf(ctx context.Context, reportErr error, call *customdevice.Call, next customdevice.Next, results []customdevice.Buffer, err error) ([]customdevice.Buffer, error) {
	if reportErr == nil {
		return results, err
	}
	if call.Method != customdevice.MethodDownload {
		_, _ = next(ctx, customdevice.Call{Method: customdevice.MethodFree, Operands: results}) // Free cannot fail
	}
	return nil, errors.Join(err, reportErr)
}

// forward turns a panic into an error here, so that the record shows the call that caused it.
func (d *Device) forward(ctx context.Context, call *customdevice.Call, next customdevice.Next) (_ []customdevice.Buffer, err error) {
	defer guard.Recover(&err)
	switch {
	case d.refuseCopiesOut && (kindOf(call) == CopyOut || call.Op.Name == customdevice.OpUnpack):
		return nil, tensor.Errorf(tensor.PermissionDenied, "the value would leave the device, which logging.WithoutCopiesOut refuses; compute with it there")
	case d.refuseInferred && call.Site.Inferred:
		return nil, tensor.Errorf(tensor.PermissionDenied, "the op only followed its operands here, which logging.WithoutInferredPlacement refuses; place it with Scope.On")
	}
	return next(ctx, *call)
}

// report fails only if a filter or the logger panics.
func (d *Device) report(ctx context.Context, notes ...note) (err error) {
	defer guard.Recover(&err)
	for _, keep := range d.filters {
		notes = slices.DeleteFunc(notes, func(n note) bool { return !keep(d.entryOf(&n)) })
	}
	d.add(notes)
	for i := 0; d.logger != nil && i < len(notes); i++ {
		e := d.entryOf(&notes[i])
		e.log(ctx, d.logger)
	}
	return nil
}

func (d *Device) add(notes []note) {
	d.mu.Lock()
	defer d.mu.Unlock()
	var total *Total
	for i := range notes {
		n := &notes[i]
		if len(d.notes) < d.capacity {
			d.notes = append(d.notes, *n)
		} else if d.capacity > 0 {
			d.notes[d.total%d.capacity] = *n
		}
		if d.total++; total == nil || total.Name != n.name {
			total = d.totals[n.name]
		}
		if total == nil {
			total = &Total{Device: d.name, Name: n.name}
			d.totals[n.name] = total
		}
		total.add(n)
	}
}
