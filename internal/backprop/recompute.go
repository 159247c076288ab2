package backprop

import (
	"slices"

	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
)

// backThroughSegments walks back along a path that lies in a segment, or in nil, and revisits those within that.
func (p *pass) backThroughSegments(path []*Call, outer *step.Segment) error {
	for len(path) > 0 {
		start := len(path) - 1
		segment := childOf(outer, path[start].segment)
		for start > 0 && childOf(outer, path[start-1].segment) == segment {
			start--
		}
		var err error
		if segment == nil {
			err = p.backAlong(path[start:])
		} else {
			err = p.revisit(path[start:], segment)
		}
		if err != nil {
			return err
		}
		path = path[:start]
	}
	return nil
}

// childOf returns the segment directly within outer that holds inner, or nil if they are the same.
func childOf(outer, inner *step.Segment) (child *step.Segment) {
	for ; inner != outer; inner = inner.Outer {
		child = inner
	}
	return child
}

// revisit walks back through a segment, and leaves only the gradients that flow out of it in memory.
func (p *pass) revisit(path []*Call, segment *step.Segment) (err error) {
	outside := p.scope
	defer func() { p.scope = outside }()
	(*step.Scope)(outside).Revisit(segment, func(s *step.Scope) []step.Handle {
		p.scope = (*ops.Scope)(s)
		err = p.backThroughSegments(path, segment)
		return step.Handles(p.outflow(path))
	})
	return err
}

// outflow returns the terms of the gradients of the values that enter a path, and of the sources on it.
func (p *pass) outflow(path []*Call) (gradients []ops.Handle) {
	done := map[ops.Handle]bool{}
	for _, call := range path {
		for _, h := range slices.Concat(call.Operands, call.Results) {
			s := p.sums[h]
			if s != nil && !done[h] && (s.ofSource || !slices.Contains(call.Results, h)) {
				gradients = append(gradients, s.terms()...)
			}
			done[h] = true
		}
	}
	return gradients
}

// terms returns the handles, some of them zero, that make up the gradient so far.
func (s *sum) terms() []ops.Handle {
	terms := []ops.Handle{s.total, s.unshared}
	for _, call := range s.lookups {
		terms = append(terms, call.Gradients...)
	}
	for _, c := range s.pieces {
		for _, call := range c.calls {
			terms = append(terms, call.Gradients...)
		}
	}
	return terms
}
