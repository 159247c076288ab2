package gpu

import (
	"encoding/binary"
	"math"
	"sync"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/gpu/backend"
	"github.com/lockstep/lockstep/internal/gpu/kernels"
	"github.com/lockstep/lockstep/tensor"
)

// A checklist has the checks that one step has queued on a device. Its lanes share it, since what one computes from bad data
// may reach another. The first check to fail in the queue is then the cause, whichever lane learns of it.
type checklist struct {
	step  *customdevice.Step
	lanes int // that have yet to wait; the device's mutex guards it

	mu     sync.Mutex     // guards the rest
	status backend.Memory // where checks report, or 0 before the first
	open   map[int]check  // by number: those that have failed, or may yet
	latest int            // number
}

// A check is a kernel that looks for bad data in the operands of an op.
type check struct {
	origin  customdevice.CallError
	explain kernels.Explanation
}

// What check.c reports.
const (
	statusWords = 3
	statusBytes = 8 * statusWords
)

// joinChecklist needs the device's mutex.
func (d *Device) joinChecklist(step *customdevice.Step) *checklist {
	c := d.checklists[step]
	if c == nil {
		c = &checklist{step: step, open: map[int]check{}}
	}
	if step != nil {
		d.checklists[step] = c
	}
	c.lanes++
	return c
}

func (d *Device) leaveChecklist(c *checklist) {
	d.mu.Lock()
	defer d.mu.Unlock()
	c.lanes--
	if c.lanes == 0 {
		delete(d.checklists, c.step)
		d.memory.release(c.status)
	}
}

// Check implements [kernels.Queue].
func (l *lane) Check(explain kernels.Explanation) (_ backend.Memory, number int, err error) {
	c := l.checklist
	if err := l.makeRoom(); err != nil { // so that the upload does not wait, which would need the mutex
		return 0, 0, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.status == 0 {
		c.status, err = l.upload(make([]byte, statusBytes))
	}
	if err != nil {
		return 0, 0, err
	}
	c.latest = c.latest%math.MaxInt32 + 1
	c.open[c.latest] = check{l.origin(), explain}
	l.checks = append(l.checks, c.latest)
	return c.status, c.latest, nil
}

// toRead returns the status, or an empty array if no check can have failed.
func (c *checklist) toRead() kernels.Array {
	c.mu.Lock()
	defer c.mu.Unlock()
	return kernels.Array{Memory: c.status, DType: tensor.Int64, Shape: tensor.Shape{statusWords * min(len(c.open), 1)}}
}

// failureIn returns the error that a copy of the status stands for, if any.
func (c *checklist) failureIn(status []byte) error {
	word := func(i int) int64 { return int64(binary.LittleEndian.Uint64(status[8*i:])) }
	if len(status) == 0 || word(0) == 0 {
		return nil
	}
	c.mu.Lock()
	failed, ok := c.open[int(word(0))]
	c.mu.Unlock()
	if !ok {
		return tensor.Errorf(tensor.Internal, "the GPU reports the failure of check %d, which is not under way", word(0))
	}
	return blame(failed.origin, failed.explain(int(word(1)), word(2)))
}

// pass forgets checks that have run, and found nothing.
func (c *checklist) pass(numbers []int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, number := range numbers {
		delete(c.open, number)
	}
}
