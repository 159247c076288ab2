package cpu

import (
	"context"
	"sync"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/cancellation"
	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/tensor"
)

// A lane is one member's state during a stage. The first member's also serves the stages that are for everyone.
type lane struct {
	arguments []*tensor.Tensor // scratch
	err       error
	_         [64]byte
}

func (l *lane) reset() {
	clear(l.arguments[:cap(l.arguments)])
	l.err = nil
}

func (f *frame) run(ctx context.Context) error {
	f.ran(f.idle)
	for i := range f.stages {
		s := &f.stages[i]
		switch {
		case s.blocks:
			f.runBlocking(ctx, s)
		case len(s.lanes) > 1 && s.bytes >= largeBytes:
			cores.Share(ctx, len(s.lanes), func(member int) { f.runLane(ctx, member, s.lanes[member]) })
		default:
			for member, instructions := range s.lanes {
				f.runLane(ctx, member, instructions)
			}
		}
		if err := f.failure(ctx, len(s.lanes)); err != nil {
			return err
		}
	}
	return nil
}

// runBlocking gives each lane a goroutine. One that fails cancels the step, since the others may be waiting for it.
func (f *frame) runBlocking(ctx context.Context, s *stage) {
	var all sync.WaitGroup
	for member, instructions := range s.lanes {
		all.Go(func() {
			l := &f.lanes[member]
			l.err = f.blame(member, instructions[0], guard.ErrGoexit)
			defer func() {
				if !cancellation.Only(ctx, l.err) {
					f.calls[member].Site.Step.Fail(l.err)
				}
			}()
			f.runLane(ctx, member, instructions)
		})
	}
	all.Wait()
}

// failure returns that of the lowest member that failed by itself, or else the first echo.
func (f *frame) failure(ctx context.Context, lanes int) (echo error) {
	for i := range lanes {
		switch err := f.lanes[i].err; {
		case err == nil:
		case !cancellation.Only(ctx, err) || err == context.Cause(ctx): //nolint:errorlint // the very error that ended it
			return err
		case echo == nil:
			echo = err
		}
	}
	return echo
}

func (f *frame) runLane(ctx context.Context, member int, instructions []*instruction) {
	l, site := &f.lanes[member], *f.calls[member].Site
	for _, in := range instructions {
		if err := ctx.Err(); err != nil {
			l.err = err
			return
		}
		site.Line = f.graph.Nodes()[in.nodes[0]].Line
		if err := f.execute(ctx, l, &site, in); err != nil {
			f.ran(in.nodes[:1])
			l.err = f.blame(member, in, err)
			return
		}
		f.ran(in.nodes)
	}
	l.err = nil
}

// ran tells the timer, which only a union of one can have.
func (f *frame) ran(nodes []int) {
	if timer := f.calls[0].Site.Timer; timer != nil {
		timer.Ran(f.graph, nodes...)
	}
}

func (f *frame) blame(member int, in *instruction, err error) error {
	node, site := &f.graph.Nodes()[in.nodes[0]], f.calls[member].Site
	return &customdevice.CallError{
		Call: node.Op.Name, Device: f.union.members[member].name, Replica: site.Replica, Replicas: site.Replicas, Line: node.Line, Err: err,
	}
}

func (f *frame) execute(ctx context.Context, l *lane, site *customdevice.Site, in *instruction) (err error) {
	defer guard.Recover(&err)
	if in.chain != nil && in.record != nil {
		return in.chain.Fold(ctx, *in.record.Folds, f.arrays[in.writes[0]], f.arrays)
	}
	if in.chain != nil {
		return in.chain.Run(ctx, f.arrays)
	}
	l.arguments = l.arguments[:0]
	for _, v := range in.in {
		l.arguments = append(l.arguments, f.tensors[v])
	}
	for _, v := range in.out {
		l.arguments = append(l.arguments, f.tensors[v])
	}
	count := len(in.in)
	if in.product != nil {
		return f.multiply(ctx, site, in, l.arguments[:count], l.arguments[count:])
	}
	return in.kernel(ctx, *site, in.attrs, l.arguments[:count:count], l.arguments[count:])
}
