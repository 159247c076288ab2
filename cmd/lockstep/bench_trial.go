package main

import (
	"context"
	"fmt"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/tensor"
)

// trialRounds is odd, so that the median is one of the times.
const trialRounds = 9

// A trial measures one collective, of one size, among one number of members.
type trial[T tensor.Element] struct {
	collectiveBench[T]
	pattern    pattern[T]
	members    int
	length     int // in elements
	iterations int // the calls in a round
}

func (t trial[T]) bytes() int { return t.length * tensor.DTypeOf[T]().Size() }

func (t trial[T]) layoutOf(rank int) layout { return layout{rank, t.members, t.length} }

func (t trial[T]) String() string {
	if t.noData {
		return fmt.Sprintf("%s in a group of %d", t.name, t.members)
	}
	return fmt.Sprintf("%s of %d bytes in a group of %d", t.name, t.bytes(), t.members)
}

// measure does one member's share. None gets a row unless the results of all are right.
func (t trial[T]) measure(ctx context.Context, c *collective.Comm) (collectiveRow, error) {
	// Ranks that were given different flags are told so here, since a send that has no receive only waits.
	label := fmt.Sprintf("%v, %v, %d iterations", t, tensor.DTypeOf[T](), t.iterations)
	if err := collective.Barrier(ctx, c, collective.WithLabel(label)); err != nil {
		return collectiveRow{}, err
	}
	o, err := t.prepare(c)
	if err != nil {
		return collectiveRow{}, err
	}
	calls, copies, err := t.timeRounds(ctx, o)
	if err != nil {
		return collectiveRow{}, err
	}
	if err := t.checkOneMore(ctx, o); err != nil {
		return collectiveRow{}, err
	}
	if err := collective.AllReduce(ctx, c, calls, calls, collective.Max); err != nil {
		return collectiveRow{}, err
	}
	row := t.row(median(calls))
	if t.timesCopy {
		row.MemcpyNs = new(median(copies))
	}
	return row, nil
}

func (t trial[T]) prepare(c *collective.Comm) (*operands[T], error) {
	l := t.layoutOf(c.Rank())
	src, err := newElements[T](t.input(l))
	if err != nil {
		return nil, err
	}
	dst, err := newElements[T](lengthOf(t.output(l)))
	if err != nil {
		return nil, err
	}
	t.pattern.fill(src, l)
	return &operands[T]{layout: l, comm: c, dst: dst, src: src, ring: collective.Shift(t.members, 1)}, nil
}

// newElements is make, with an error where Go's runtime would abort the process.
func newElements[T tensor.Element](length int) ([]T, error) {
	zeros, err := tensor.Zeros(tensor.DTypeOf[T](), length)
	if err != nil {
		return nil, err
	}
	return tensor.View[T](zeros)
}

// timeRounds returns this member's nanoseconds for a call and for a copy, in each round. It checks the last result.
func (t trial[T]) timeRounds(ctx context.Context, o *operands[T]) (calls, copies []int64, err error) {
	var result []T
	call := func() (err error) {
		result, err = t.call(ctx, o)
		return err
	}
	plainCopy := func() error {
		copy(o.dst, o.src)
		return nil
	}
	calls = make([]int64, trialRounds)
	copies = make([]int64, trialRounds)
	for round := range trialRounds {
		if t.timesCopy {
			copies[round], err = meanTime(ctx, o.comm, t.iterations, plainCopy)
			if err != nil {
				return nil, nil, err
			}
		}
		calls[round], err = meanTime(ctx, o.comm, t.iterations, call)
		if err != nil {
			return nil, nil, err
		}
	}
	// No member's check may take a core from another that is still being timed.
	if err := collective.Barrier(ctx, o.comm); err != nil {
		return nil, nil, err
	}
	return calls, copies, t.pattern.check(result, t.output(o.layout), t.members)
}

// meanTime is in nanoseconds. The members start together.
func meanTime(ctx context.Context, c *collective.Comm, iterations int, work func() error) (int64, error) {
	if err := collective.Barrier(ctx, c); err != nil {
		return 0, err
	}
	start := time.Now()
	for range iterations {
		if err := work(); err != nil {
			return 0, err
		}
	}
	return time.Since(start).Nanoseconds() / int64(iterations), nil
}

// checkOneMore starts from zeros, since a timed call finds the right result already there.
func (t trial[T]) checkOneMore(ctx context.Context, o *operands[T]) error {
	clear(o.dst)
	result, err := t.call(ctx, o)
	if err != nil {
		return err
	}
	return t.pattern.check(result, t.output(o.layout), t.members)
}

func (t trial[T]) row(nsPerOp int64) collectiveRow {
	algorithm := float64(t.bytes()) / float64(max(nsPerOp, 1)) // a coarse clock may see no time pass
	row := collectiveRow{
		Peer:       "lockstep",
		Collective: t.name,
		Members:    t.members,
		Bytes:      t.bytes(),
		Iterations: t.iterations,
		NsPerOp:    nsPerOp,
		AlgBW:      algorithm,
		BusBW:      algorithm * t.bus(float64(t.members)),
	}
	if !t.noData {
		row.DType = tensor.DTypeOf[T]().String()
	}
	return row
}
