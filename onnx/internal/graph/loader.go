package graph

import (
	"context"
	"fmt"
	"runtime/debug"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/internal/sharded"
	"github.com/lockstep/lockstep/tensor"
)

// A loader reads the deferred weights, one at a time. Reading can fail in one process alone, so all agree on each outcome.
type loader struct {
	device customdevice.Device
	copied int // bytes that it has read, and that the device has its own copy of
}

// inMemory returns the elements of a leaf that is no longer deferred, for a variable.
func (e *edge) inMemory() *tensor.Tensor {
	first := e.constant.Stored()
	if e.initializer { // nothing else has its memory
		memory.Donate(first, len(first.Bytes()))
	}
	return first
}

// firstValue returns what variable.New takes, and whether that is finite. A mask that hides with -∞ is not, and no optimizer
// could change it.
//
// What it reads is not donated: a device could not write there, so the first step would need the weight's memory twice.
func (l *loader) firstValue(ctx context.Context, e *edge) (first any, finite bool, _ error) {
	d := e.deferred
	if d == nil {
		return e.inMemory(), kernel.AllFinite(context.Background(), e.constant.Stored()), nil
	}
	whole, start, stop := customdevice.NewType(d.DType, d.Shape), 0, d.Shape[0]
	shards := driver.Shards(l.device, whole)
	if shards {
		start, stop = sharded.OwnRows(l.device, d.Shape)
	}
	own, err := d.Rows(start, stop)
	all, err := job.Gather(ctx, job.Processes(l.device), job.Finite, err == nil && kernel.AllFinite(context.Background(), own), err)
	if err != nil {
		return nil, false, fmt.Errorf("tensor %q: %w", e.name, err)
	}
	l.copied += len(own.Bytes())
	first = own
	if shards {
		first = sharded.First{Whole: whole, Own: own}
	}
	return first, !slices.Contains(all, false), nil
}

// readConstants reads the leaves that are still deferred, and so are no variables.
func (l *loader) readConstants(ctx context.Context, leaves []*edge) (err error) {
	for _, e := range leaves {
		if e.deferred == nil || err != nil {
			continue
		}
		var t *tensor.Tensor
		t, err = e.deferred.Rows(0, e.deferred.Shape[0])
		if err != nil {
			err = fmt.Errorf("tensor %q: %w", e.name, err)
			continue
		}
		e.constant, e.deferred, e.stored.RawData = e.constant.Holding(t), nil, t.Bytes()
	}
	return job.Agree(ctx, job.Processes(l.device), job.Loaded, "", err)
}

// collect has Go return what was read. Training may make too little garbage to bring that about.
func (l *loader) collect() {
	const worthCollecting = 16 << 20
	if l.copied >= worthCollecting {
		debug.FreeOSMemory()
	}
}
