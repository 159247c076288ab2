// Package backprop is the engine of package autodiff: the tape, the gradient rules, and the walk back along a tape. It also
// has the accumulation of micro-batches, one part at a time, that package train traces.
package backprop

import (
	"slices"
	"sync"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
)

// A Tape is autodiff.Tape.
type Tape struct {
	scope   *ops.Scope
	missed  func(step.Handle) bool
	mu      sync.Mutex
	records []*Call
}

// Record starts a tape of all later ops of the step, on any device.
func Record(s *ops.Scope) *Tape {
	t := &Tape{scope: s}
	t.missed = (*step.Scope)(s).Observe(func(e step.Event) {
		call := &Call{Name: e.Op, Attrs: e.Attrs, Operands: step.As[ops.Handle](e.Operands), Results: step.As[ops.Handle](e.Results), Line: e.Line}
		call.segment = e.Segment
		t.mu.Lock()
		defer t.mu.Unlock()
		t.records = append(t.records, call)
	})
	return t
}

// Gradients is autodiff.Gradients.
func Gradients[S ops.Source](t *Tape, target ops.Handle, sources ...S) []ops.Handle {
	if t == nil {
		t = &Tape{}
	}
	reads := readsOf(t, sources)
	var gradients []ops.Handle
	p, err := t.walkBack(target, reads, walk{})
	if err == nil {
		gradients = p.collect(reads)
		err = t.scope.Err()
	}
	if err != nil {
		return slices.Repeat([]ops.Handle{t.scope.Fail("Gradient", err)}, len(sources))
	}
	return gradients
}

// readsOf leaves out a variable's released reads that the tape never saw in use, such as an earlier micro-batch's.
func readsOf[S ops.Source](t *Tape, sources []S) [][]ops.Handle {
	used := sync.OnceValue(func() map[ops.Handle]bool {
		used := map[ops.Handle]bool{}
		for _, record := range t.recorded() {
			for _, h := range record.Operands {
				used[h] = true
			}
		}
		return used
	})
	reads := make([][]ops.Handle, len(sources))
	for i, source := range sources {
		switch source := ops.Source(source).(type) {
		case nil:
			reads[i] = []ops.Handle{{}}
		case ops.Handle:
			reads[i] = []ops.Handle{source}
		default:
			reads[i] = slices.DeleteFunc(slices.Clone(source.Reads(t.scope)), func(h ops.Handle) bool { return h.Err() != nil && !used()[h] })
		}
	}
	return reads
}

func (t *Tape) recorded() []*Call {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.records[:len(t.records):len(t.records)]
}

// A walk says how to go back along a tape.
type walk struct {
	summed bool // a per-device target stands for the sum of its replicas' parts
	sparse bool // tables collect their lookups, in place of a gradient
	own    bool // the replicas' gradients stay apart as far as the sources, where they can
}

func (t *Tape) walkBack(target ops.Handle, reads [][]ops.Handle, how walk) (*pass, error) {
	if err := checkDifferentiable("target", target); err != nil {
		return nil, err
	}
	p := &pass{scope: t.scope, sums: map[ops.Handle]*sum{}}
	for _, handles := range reads {
		for _, h := range handles {
			if err := checkDifferentiable("source", h); err != nil {
				return nil, err
			}
			if !how.summed && isPerDevice(target) && !isPerDevice(h) {
				return nil, invalid.Argument("the target is per-device and the source is mirrored; reduce the batch with parallel.Mean or " +
					"parallel.Sum in place of ops.Mean or ops.Sum, or differentiate with respect to parallel.Vary of the source for each replica's own gradient")
			}
			p.sums[h] = &sum{ofSource: true, takesOwn: how.own && !isPerDevice(h)}
		}
	}
	if p.sums[target] == nil && t.missed != nil && t.missed(step.Handle(target)) {
		return nil, invalid.Argument("the tape has not seen the target being computed; call autodiff.Record before the forward pass")
	}
	path := p.followAll(t.recorded())
	if how.sparse {
		p.findTables(path, target, reads)
	}
	return p, p.run(path, target)
}

func checkDifferentiable(role string, h ops.Handle) error {
	switch {
	case h.Err() != nil:
		return h.Err()
	case !h.DType().IsFloat():
		return invalid.Argument("the %s is %v; only floats have gradients", role, h.DType())
	case h.Device() == nil:
		return invalid.Argument("the %s is on no device; make it with ops.Const", role)
	}
	return nil
}

func isPerDevice(h ops.Handle) bool { return h.Type().Kind == customdevice.PerDevice }
