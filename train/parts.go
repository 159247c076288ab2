package train

import (
	"iter"
	"slices"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/even"
	jobs "github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// A part is one micro-batch.
type part struct {
	start, stop int   // counting the examples of all parts in turn
	skipped     []int // as step.Scope.Part takes them
	first, last int   // it has this process's rows from first up to last
	rows        []int // how many each process has, if each holds only its own
}

// scope returns s for work on the part, so that it draws the random values that its rows would in the whole batch.
func (p part) scope(s *ops.Scope) *ops.Scope {
	return (*ops.Scope)((*step.Scope)(s).Part(p.start, p.stop, p.skipped))
}

// parts returns how many parts of at most the given size the batch makes. A size of 0 means one.
func (b batch) parts(size int) int {
	if size == 0 {
		return 1
	}
	parts := (b.examples-1)/size + 1
	if !b.isLocal() {
		return parts
	}
	most := 0 // more parts would only leave processes idle
	for _, o := range b.offers {
		most = max(most, o.Rows)
	}
	return min(parts, most)
}

// isLocal reports whether each process has data of its own, and not its replicas' rows of a batch that they all share.
func (b batch) isLocal() bool {
	return b.Partial && slices.ContainsFunc(b.offers, func(o offer) bool {
		start, stop := o.rowsIn(0, b.examples, b.replicas())
		alike := slices.Equal(o.DTypes, b.offers[0].DTypes) && slices.EqualFunc(o.Shapes, b.offers[0].Shapes, tensor.Shape.Equal)
		return o.Passed != b.examples || o.Rows != stop-start || !alike
	})
}

// rowsIn returns those of some consecutive examples that parallel.Shard gives the process.
func (o offer) rowsIn(start, stop, replicas int) (first, last int) {
	return start + even.Start(stop-start, replicas, o.start), start + even.Start(stop-start, replicas, o.stop())
}

// split returns the batch's parts, and the batch that their rows are in. A batch that is not local is split into
// consecutive examples wherever they were read, so that the result does not depend on that.
func (b batch) split(s *ops.Scope, parts int) (batch, iter.Seq[part], error) {
	if !b.Partial {
		return b, b.consecutive(parts), nil
	}
	processes := jobs.Processes(s.Device())
	if b.isLocal() {
		return b, b.scattered(parts, processes.Rank()), nil
	}
	moved, err := b.exchange(s, processes, parts)
	return moved, func(yield func(part) bool) {
		next := 0
		for p := range b.consecutive(parts) {
			for _, o := range b.offers {
				first, last := o.rowsIn(p.start, p.stop, b.replicas())
				p.rows = append(p.rows, last-first)
			}
			p.first, p.last = next, next+p.rows[processes.Rank()]
			next = p.last
			if !yield(p) {
				return
			}
		}
	}, err
}

func (b batch) replicas() int { return b.offers[len(b.offers)-1].stop() }

func (b batch) consecutive(parts int) iter.Seq[part] {
	return func(yield func(part) bool) {
		for i := range parts {
			start, stop := even.Start(b.examples, parts, i), even.Start(b.examples, parts, i+1)
			if !yield(part{start: start, stop: stop, first: start, last: stop}) {
				return
			}
		}
	}
}

// exchange returns the batch with this process's rows of each consecutive part in turn.
func (b batch) exchange(s *ops.Scope, processes *collective.Comm, parts int) (batch, error) {
	ownFirst, ownLast := b.offers[processes.Rank()].rowsIn(0, b.examples, b.replicas())
	var runs [][2]int // of own rows, in the order in which they are sent
	sent, received := make([]int, len(b.offers)), 0
	for process, o := range b.offers {
		for p := range b.consecutive(parts) {
			first, last := o.rowsIn(p.start, p.stop, b.replicas())
			if process == processes.Rank() {
				received += last - first
			}
			first, last = max(first, ownFirst), min(last, ownLast)
			if first < last {
				runs = append(runs, [2]int{first - ownFirst, last - ownFirst})
				sent[process] += last - first
			}
		}
	}
	fields := make([]*tensor.Tensor, len(b.Fields))
	for i, field := range b.Fields {
		row := field.Shape()[1:]
		size := row.Len() * field.DType().Size()
		outgoing := make([]byte, 0, len(field.Bytes()))
		for _, run := range runs {
			outgoing = append(outgoing, field.Bytes()[run[0]*size:run[1]*size]...)
		}
		counts := make([]int, len(sent))
		for process, rows := range sent {
			counts[process] = rows * size
		}
		var err error
		if fields[i], err = tensor.Zeros(field.DType(), slices.Concat([]int{received}, row)...); err != nil {
			return b, err
		}
		_, err = collective.AllToAll(s.Context(), processes, fields[i].Bytes(), outgoing, collective.WithCounts(counts), collective.WithLabel("the rows of micro-batches"))
		if err != nil {
			return b, err
		}
	}
	b.Fields = fields
	return b, nil
}

// scattered gives each part some consecutive rows of every process, so that local data stays where it is. A process
// gives a part as many as dealing out the whole batch would, which makes the parts even.
func (b batch) scattered(parts, process int) iter.Seq[part] {
	// dealt counts those of the batch's first examples that would go to the parts before the given one.
	dealt := func(examples, part int) int { return even.Start(examples, parts, part) }
	return func(yield func(part) bool) {
		for i := range parts {
			p := part{start: dealt(b.examples, i), stop: dealt(b.examples, i+1)}
			before, beforeInPart := 0, 0 // the examples of earlier processes
			for other, o := range b.offers {
				first := dealt(before+o.Rows, i) - dealt(before, i)
				last := dealt(before+o.Rows, i+1) - dealt(before, i+1)
				if other == process {
					p.first, p.last = first, last
				}
				p.rows = append(p.rows, last-first)
				for range o.Replicas {
					p.skipped = append(p.skipped, before+first-beforeInPart)
				}
				before, beforeInPart = before+o.Rows, beforeInPart+last-first
			}
			if !yield(p) {
				return
			}
		}
	}
}
