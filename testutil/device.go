package testutil

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime/pprof"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/parallel"
)

// A deviceRule is one rule of the device contract, and its check.
type deviceRule struct {
	text  string
	check func(context.Context, customdevice.Device) error
}

const (
	closeRule = "Close must be safe twice and with work in flight, and later calls must neither panic nor hang"
	freeRule  = "each buffer must be freed exactly once, also when a call fails"
)

// TestDevice checks an implementation of [customdevice.Device], plain or parallel, and returns an error that says
// which rule it broke. It calls open for each rule, and closes what it gets.
//
// It runs every built-in op, on every type that the op takes, against an independent reference: with empty, odd and
// broadcast shapes, NaN, infinities and the limits of integers. Declined ops run by fallback, so do not make that
// strict. A type is skipped if Upload refuses it as Unimplemented, except float32. It then checks who owns memory,
// failures, cancellation, concurrent use and Close, and that no goroutine is left. If a [Tracker] lies beneath the
// device, its buffers must have been freed, once each.
//
// For one rule it has up to three devices open at once, in one parallel device, and makes each replica in turn late for
// every collective that moves data. While the first is open, open may return an error or the same device, or wait for
// the first to be closed. The first is then listed twice, as it is if the two are of different remote
// clusters. That cannot show whether a collective waits for other devices.
func TestDevice(ctx context.Context, open func() (customdevice.Device, error)) error {
	if ctx == nil || open == nil {
		return invalid.Argument("TestDevice needs a context, and a function that opens the device")
	}
	for _, rule := range []deviceRule{
		{"Name must be one that ParseName reads back", checkName},
		{"Download must give the type, shape and bits that were uploaded", checkCopies},
		{"Upload must not read its tensor once Wait has returned", checkUploadCopies},
		{"Download must return memory that belongs to the caller", checkDownloadCopies},
		{"Execute must return ErrDeclined for an op that it does not know", checkDeclines},
		{"Execute must not change its op, nor keep or change its slices", checkArguments},
		{"every result must be a new reference, which outlives the others and any Free while work is pending", checkReferences},
		{"every op must give the results of the reference, and leave its operands unchanged", checkLocalOps},
		{"bad data must fail its step by Wait at the latest, and not the next step", checkBadData},
		{"values must move between devices intact", checkTransfers},
		{"no lane may hold up another, and every collective must give the results of the reference", checkCollectiveOps},
		{"a collective must run natively only if Site.AgreeOnNative says so", checkMixedCollectives},
		lateRule(open),
		{"the call of a graph must be declined, or give the results and the failures of its ops", checkCalls},
		{"a call that blocks must end when its context does", checkCancellation},
		{"calls on different lanes must be safe at once", checkConcurrentUse},
		{closeRule, checkDeviceClose},
	} {
		if err := watched(ctx, func(ctx context.Context) error { return rule.apply(ctx, open) }); err != nil {
			if broken, ok := errors.AsType[brokenRule](err); ok {
				return broken
			}
			return brokenRule{rule.text, err}
		}
	}
	return nil
}

type brokenRule struct {
	text  string
	cause error
}

func (b brokenRule) Error() string { return fmt.Sprintf("%s, but: %v", b.text, b.cause) }
func (b brokenRule) Unwrap() error { return b.cause }

// goroutineLabel marks the goroutines that a device or a simulation starts, which tells them from those of other tests.
const goroutineLabel = "lockstep.testutil"

var lastLabel atomic.Uint64

func newLabel() string { return strconv.FormatUint(lastLabel.Add(1), 10) }

func (r deviceRule) apply(ctx context.Context, open func() (customdevice.Device, error)) (err error) {
	label := newLabel()
	pprof.Do(ctx, pprof.Labels(goroutineLabel, label), func(ctx context.Context) { err = r.checkFresh(ctx, open) })
	if err != nil {
		return err
	}
	left := goroutinesOf(label)
	for delay := time.Millisecond; left != "" && delay < 4*time.Second; delay *= 2 {
		time.Sleep(delay)
		left = goroutinesOf(label)
	}
	if left != "" {
		return brokenRule{"Close must end the device's goroutines", fmt.Errorf("these are still running:\n%s", left)}
	}
	return nil
}

func (r deviceRule) checkFresh(ctx context.Context, open func() (customdevice.Device, error)) error {
	d, err := open()
	var guarded *customdevice.Fallback
	if err == nil {
		guarded, err = customdevice.NewFallback(d)
	}
	if err != nil {
		return brokenRule{"open must return a device", err}
	}
	defer guarded.Close() //nolint:errcheck // only after another failure
	if err := r.check(ctx, d); err != nil {
		return err
	}
	// A closed device may ignore Free.
	if err := trackersErr(d); err != nil && r.text != closeRule {
		return brokenRule{freeRule, err}
	}
	if err := guarded.Close(); err != nil {
		return brokenRule{closeRule, err}
	}
	return nil
}

func goroutinesOf(label string) string {
	var profile strings.Builder
	_ = pprof.Lookup("goroutine").WriteTo(&profile, 1) // a strings.Builder cannot fail
	stacks := slices.DeleteFunc(strings.Split(profile.String(), "\n\n"), func(stack string) bool {
		return !strings.Contains(stack, fmt.Sprintf("%q:%q", goroutineLabel, label))
	})
	return strings.Join(stacks, "\n\n")
}

func trackersErr(d customdevice.Device) (err error) {
	for ; d != nil && err == nil; d = customdevice.Unwrap(d) {
		switch d := d.(type) {
		case *Tracker:
			err = d.Err()
		case customdevice.Topology:
			for _, component := range d.Components() {
				err = cmp.Or(err, trackersErr(component))
			}
		}
	}
	return err
}

// beside calls f with a parallel device over d and others, and leaves d open.
func beside(d customdevice.Device, others []customdevice.Device, f func(*parallel.Device) error) error {
	devices := append([]customdevice.Device{d}, others...)
	for i, device := range devices {
		devices[i] = &borrowed{wrapper{customdevice.Intercept(device, pass)}}
	}
	pd, err := parallel.New(devices)
	if err != nil {
		return err
	}
	defer pd.Close()
	return f(pd)
}

type borrowed struct{ wrapper }

func (*borrowed) Close() error { return nil }

func pass(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
	return next(ctx, call)
}
