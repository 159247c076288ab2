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

func (f *frame) run(ctx context.Context) error {
	f.ran(f.Idle)
	for i := range f.Stages {
		s := &f.Stages[i]
		switch {
		case s.Waits:
			f.runApart(ctx, s)
		case len(s.Sequences) > 1 && s.Bytes >= compile.LargeBytes:
			cores.Abreast(ctx, len(s.Sequences), func(ctx context.Context, member int) { f.runSequence(ctx, member, s.Sequences[member]) })
		default:
			for member, instructions := range s.Sequences {
				f.runSequence(ctx, member, instructions)
			}
		}
		if err := f.failure(ctx, len(s.Sequences)); err != nil {
			return err
		}
	}
	return nil
}

// runApart gives each sequence a goroutine. One that fails cancels the step, since the others may be waiting for it.
func (f *frame) runApart(ctx context.Context, s *compile.Stage) {
	var all sync.WaitGroup
	for member, instructions := range s.Sequences {
		all.Go(func() {
			r := &f.runners[member]
			r.err = f.blame(member, instructions[0], guard.ErrGoexit)
			defer func() {
				if !cancellation.Only(ctx, r.err) {
					f.calls[member].Site.Step.Fail(r.err)
				}
			}()
			f.runSequence(ctx, member, instructions)
		})
	}
	all.Wait()
}

// failure returns that of the lowest member that failed by itself, or else the first echo.
func (f *frame) failure(ctx context.Context, members int) (echo error) {
	for i := range members {
		switch err := f.runners[i].err; {
		case err == nil:
		case !cancellation.Only(ctx, err) || err == context.Cause(ctx): //nolint:errorlint // the very error that ended it
			return err
		case echo == nil:
			echo = err
		}
	}
	return echo
}

func (f *frame) runSequence(ctx context.Context, member int, instructions []*compile.Instruction) {
	r, site := &f.runners[member], *f.calls[member].Site
	for _, in := range instructions {
		if err := ctx.Err(); err != nil {
			r.err = err
			return
		}
		site.Line = f.graph.Nodes()[in.Nodes[0]].Line
		if err := f.execute(ctx, r, &site, in); err != nil {
			f.ran(in.Nodes[:1])
			r.err = f.blame(member, in, err)
			return
		}
		f.ran(in.Nodes)
	}
	r.err = nil
}

// ran tells the timer, which only a union of one can have.
func (f *frame) ran(nodes []int) {
	if timer := f.calls[0].Site.Timer; timer != nil {
		timer.Ran(f.graph, nodes...)
	}
}

func (f *frame) blame(member int, in *compile.Instruction, err error) error {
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
