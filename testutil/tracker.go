package testutil

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/tensor"
)

// maxReported bounds each list in a Tracker's report.
const maxReported = 10

// A Tracker is a device that knows where each of its buffers came from.
type Tracker struct {
	wrapper
	mu      sync.Mutex
	made    int
	live    map[*tracked]bool
	misused []string
	misuses int
}

type tracked struct {
	customdevice.Buffer
	owner  *Tracker
	number int
	origin origin
}

type origin struct{ typ, call, line string }

func (o origin) String() string {
	return fmt.Sprintf("%s from %s at %s", o.typ, o.call, cmp.Or(o.line, "an unknown line"))
}

// TrackBuffers wraps d to find buffers that are leaked, freed twice or used after they were freed. Neither a second
// free nor such a use reaches d. Put it beneath the wrappers that you test, and ask [Tracker.Err] at the end.
func TrackBuffers(d customdevice.Device) *Tracker {
	t := &Tracker{live: map[*tracked]bool{}}
	t.Device = customdevice.Intercept(d, t.intercept)
	return t
}

func (t *Tracker) intercept(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
	var misuse error
	if call.Method != customdevice.MethodUpload {
		call.Operands, misuse = t.open(call)
	}
	if misuse != nil && call.Method != customdevice.MethodFree {
		return nil, misuse
	}
	results, err := next(ctx, call)
	if err != nil || call.Method == customdevice.MethodDownload {
		return results, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for i, b := range results {
		if b != nil && !isForeign(b) {
			t.made++
			own := &tracked{b, t, t.made, origin{b.Type().String(), call.Name(), call.Site.Line}}
			results[i], t.live[own] = own, true
		}
	}
	return results, nil
}

// open returns the wrapped device's buffers for those operands that are live.
func (t *Tracker) open(call customdevice.Call) (inner []customdevice.Buffer, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, b := range call.Operands {
		switch own, ok := b.(*tracked); {
		case !ok || own.owner != t:
			inner = append(inner, b)
		case !t.live[own] && call.Method == customdevice.MethodFree:
			err = t.misuse(fmt.Sprintf("%v was freed twice", own.origin))
		case !t.live[own]:
			err = t.misuse(fmt.Sprintf("%v was freed, and then used by %s at %s", own.origin, call.Name(), call.Site.Line))
		default:
			if inner = append(inner, own.Buffer); call.Method == customdevice.MethodFree {
				delete(t.live, own)
			}
		}
	}
	return inner, err
}

func (t *Tracker) misuse(text string) error {
	if t.misuses++; len(t.misused) < maxReported {
		t.misused = append(t.misused, text)
	}
	return tensor.Errorf(tensor.FailedPrecondition, "%s", text)
}

// Live returns the number of buffers that have not been freed.
func (t *Tracker) Live() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.live)
}

// Err lists the buffers that were misused and those that are still live, oldest first, each with the call and the
// line that made it. It is nil if there are none.
func (t *Tracker) Err() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.misuses == 0 && len(t.live) == 0 {
		return nil
	}
	var origins []origin
	counts := map[origin]int{}
	for _, b := range slices.SortedFunc(maps.Keys(t.live), func(a, b *tracked) int { return a.number - b.number }) {
		if counts[b.origin]++; counts[b.origin] == 1 {
			origins = append(origins, b.origin)
		}
	}
	lines := slices.Clone(t.misused)
	for _, o := range origins[:min(len(origins), maxReported)] {
		lines = append(lines, fmt.Sprintf("%v was never freed (%d of them)", o, counts[o]))
	}
	return fmt.Errorf("buffers of %v: %d leaked, %d misused:\n\t%s", t.Name().Short(), len(t.live), t.misuses, strings.Join(lines, "\n\t"))
}
