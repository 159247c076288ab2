package cpu

import (
	"context"
	"sync"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/cancellation"
	"github.com/lockstep/lockstep/internal/compile"
	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/tensor"
)

// A runner is one member's state during a stage. The first member's also serves the stages that are for everyone.
type runner struct {
	arguments []*tensor.Tensor // scratch
	err       error
	_         [64]byte
}

func (r *runner) reset() {
	clear(r.arguments[:cap(r.arguments)])
	r.err = nil
}

func (f *frame) run(ctx context.Context) (err error) {
	defer func() { f.flights.abandon(err) }()
	f.ran(f.Idle)
	for i := range f.Stages {
		s := &f.Stages[i]
		runners := f.runners[:len(s.Sequences)]
		switch {
		case s.Waits:
			f.runApart(ctx, s)
		case len(s.Sequences) > 1 && s.Bytes >= compile.LargeBytes:
			cores.Abreast(ctx, len(s.Sequences), func(ctx context.Context, member int) {
				runners[member].err = f.runSequence(ctx, member, s.Sequences[member])
			})
		default:
			for member, instructions := range s.Sequences {
				runners[member].err = f.runSequence(ctx, member, instructions)
			}
		}
		if err := failure(ctx, runners); err != nil {
			return err
		}
	}
	return nil
}

// runApart gives each sequence a goroutine.
func (f *frame) runApart(ctx context.Context, s *compile.Stage) {
	var all sync.WaitGroup
	for member, instructions := range s.Sequences {
		all.Go(func() {
			f.waiting(ctx, &f.runners[member], member, instructions[0], func() error { return f.runSequence(ctx, member, instructions) })
		})
	}
	all.Wait()
}

// waiting does a member's work on a goroutine of its own. If that fails it cancels the step, since the others may be waiting.
func (f *frame) waiting(ctx context.Context, r *runner, member int, first *compile.Instruction, work func() error) {
	r.err = f.blame(member, first, guard.ErrGoexit)
	defer func() {
		if !cancellation.Only(ctx, r.err) {
			f.calls[member].Site.Step.Fail(r.err)
		}
	}()
	r.err = work()
}

// failure returns that of the lowest member that failed by itself, or else the first echo.
func failure(ctx context.Context, runners []runner) (echo error) {
	for i := range runners {
		switch err := runners[i].err; {
		case err == nil:
		case !cancellation.Only(ctx, err) || err == context.Cause(ctx): //nolint:errorlint // the very error that ended it
			return err
		case echo == nil:
			echo = err
		}
	}
	return echo
}

func (f *frame) runSequence(ctx context.Context, member int, instructions []*compile.Instruction) error {
	r, site := &f.runners[member], *f.calls[member].Site
	for _, in := range instructions {
		err := ctx.Err()
		switch {
		case err != nil:
		case in.Background != nil:
			f.start(ctx, in)
		case in.Awaits != nil:
			err = f.flights.await()
			f.ran(in.Nodes)
		default:
			f.flights.yield()
			site.Line = f.graph.Nodes()[in.Nodes[0]].Line
			err = f.blame(member, in, f.execute(ctx, r, &site, in))
			if err == nil {
				f.ran(in.Nodes)
			} else {
				f.ran(in.Nodes[:1])
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// ran tells the timer, which only a union of one can have.
func (f *frame) ran(nodes []int) {
	if timer := f.calls[0].Site.Timer; timer != nil {
		timer.Ran(f.graph, nodes...)
	}
}

// blame returns nil for no error.
func (f *frame) blame(member int, in *compile.Instruction, err error) error {
	if err == nil {
		return nil
	}
	node, site := &f.graph.Nodes()[in.Nodes[0]], f.calls[member].Site
	return &customdevice.CallError{
		Call: node.Op.Name, Device: f.union.members[member].name, Replica: site.Replica, Replicas: site.Replicas, Line: node.Line, Err: err,
	}
}

func (f *frame) execute(ctx context.Context, r *runner, site *customdevice.Site, in *compile.Instruction) (err error) {
	defer guard.Recover(&err)
	if in.Chain != nil && in.Record != nil {
		return in.Chain.Fold(ctx, *in.Record.Folds, f.arrays[in.Writes[0]], f.arrays)
	}
	if in.Chain != nil {
		return in.Chain.Run(ctx, f.arrays)
	}
	r.arguments = r.arguments[:0]
	for _, v := range in.In {
		r.arguments = append(r.arguments, f.tensors[v])
	}
	for _, v := range in.Out {
		r.arguments = append(r.arguments, f.tensors[v])
	}
	count := len(in.In)
	if in.Product != nil {
		return f.multiply(ctx, site, in, r.arguments[:count], r.arguments[count:])
	}
	if in.Convolution != nil {
		return f.convolve(ctx, site, in, r.arguments[:count], r.arguments[count])
	}
	return in.Kernel(ctx, *site, in.Attrs, r.arguments[:count:count], r.arguments[count:])
}
