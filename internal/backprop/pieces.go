package backprop

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// The rules of Slice and Gather give a gradient as large as the whole operand, however little they took from it. For a
// value that is cut into many pieces, as a sequence is, that would cost the square of its length. So their gradients
// are collected until they cover as much as the value, and then made into one.

// pieces are ops of one name that took parts of a value along one axis, and whose gradients are of one kind.
type pieces struct {
	name    string
	axis    int
	kind    customdevice.Kind
	calls   []*Call
	covered int // elements of their gradients
}

// pieceAxis returns the axis of an op whose gradient can be joined with others.
func pieceAxis(call *Call) (axis int, ok bool) {
	if call.Name != "Slice" && call.Name != "Gather" {
		return 0, false
	}
	whole := call.Operands[0]
	shape, err := whole.Shape()
	if err != nil || whole.Len() == 0 {
		return 0, false
	}
	axis = (call.Attrs.Int("axis") + len(shape)) % len(shape)
	if call.Name == "Gather" {
		return axis, !whole.Type().Ragged() // its gradients are reshaped by numbers
	}
	// Where shards are uneven, only bounds that count from the start are the same on all.
	start, stop := call.Attrs.Int("start"), call.Attrs.Int("stop")
	return axis, shape[axis] >= 0 || start >= 0 && stop >= 0 && stop != ops.End
}

func (p *pass) addPiece(call *Call, axis int) error {
	whole, gradient := call.Operands[0], call.Gradients[0]
	into, kind := p.sums[whole], gradient.Type().Kind
	if into.ofTable {
		into.lookups = append(into.lookups, call)
		return nil
	}
	i := slices.IndexFunc(into.pieces, func(c *pieces) bool { return c.name == call.Name && c.axis == axis && c.kind == kind })
	if i < 0 {
		i = len(into.pieces)
		into.pieces = append(into.pieces, &pieces{name: call.Name, axis: axis, kind: kind})
		p.cut = append(p.cut, whole)
	}
	c := into.pieces[i]
	c.calls = append(c.calls, call)
	c.covered += largestPart(gradient)
	if c.covered < largestPart(whole) {
		return nil
	}
	return p.join(c)
}

// largestPart returns the number of elements on the replica that has most.
func largestPart(h ops.Handle) int {
	t := h.Type()
	most := t.Shape().Len()
	for replica := 1; t.Ragged() && replica < customdevice.Replicas(h.Device()); replica++ {
		most = max(most, t.ShapeOn(replica).Len())
	}
	return most
}

// joinPieces completes the gradients of the values.
func (p *pass) joinPieces(values []ops.Handle) error {
	for _, value := range values {
		for i := 0; p.sums[value] != nil && i < len(p.sums[value].pieces); i++ {
			if err := p.join(p.sums[value].pieces[i]); err != nil {
				return err
			}
		}
	}
	return nil
}

func (p *pass) join(c *pieces) error {
	calls := c.calls
	c.calls, c.covered = nil, 0
	switch len(calls) {
	case 0:
		return nil
	case 1:
		return p.passOn(calls[0])
	}
	whole, joined := calls[0].Operands[0], joinSlices
	if c.name == "Gather" {
		joined = joinGathers
	}
	gradient := joined(on(p.scope, whole), whole, c.axis, calls)
	if gradient.Err() == nil {
		p.contribute(whole, gradient)
	}
	return gradient.Err()
}

// An interval is the gradient of the part of a value from start up to stop.
type interval struct {
	start, stop int
	gradient    ops.Handle
}

func joinSlices(s *ops.Scope, whole ops.Handle, axis int, calls []*Call) ops.Handle {
	intervals := make([]interval, len(calls))
	for i, call := range calls {
		start, gradient := call.Attrs.Int("start"), call.Gradients[0]
		if start == ops.End {
			start = whole.Dim(axis)
		} else if start < 0 {
			start += whole.Dim(axis)
		}
		intervals[i] = interval{start, start + gradient.Dim(axis), gradient}
	}
	slices.SortStableFunc(intervals, func(a, b interval) int { return cmp.Compare(a.start, b.start) })
	gradients, abut := make([]ops.Handle, len(intervals)), true
	for i, part := range intervals {
		gradients[i] = part.gradient
		abut = abut && (i == 0 || intervals[i-1].stop == part.start)
	}
	joined := ops.Concat(s, axis, gradients...)
	switch {
	case !abut:
		return ops.ScatterAdd(s, ops.FillLike(s, whole, 0), axis, ops.Const(s, positions(intervals)), joined)
	case joined.Type().Fits(whole.Type()):
		return joined
	}
	return ops.Apply(s, "PadLike", customdevice.Attrs{"axis": axis, "start": intervals[0].start, "stop": intervals[len(intervals)-1].stop}, joined, whole)
}

func positions(intervals []interval) (all []int64) {
	for _, part := range intervals {
		for position := part.start; position < part.stop; position++ {
			all = append(all, int64(position))
		}
	}
	return all
}

func joinGathers(s *ops.Scope, whole ops.Handle, axis int, calls []*Call) ops.Handle {
	flat := slices.Clone(whole.Type().Shape())
	flat[axis] = -1
	indices, gradients := make([]ops.Handle, len(calls)), make([]ops.Handle, len(calls))
	for i, call := range calls {
		indices[i] = ops.Reshape(s, ops.Cast(s, call.Operands[1], tensor.Int64), -1)
		gradients[i] = ops.Reshape(s, call.Gradients[0], flat...)
	}
	return ops.ScatterAdd(s, ops.FillLike(s, whole, 0), axis, ops.Concat(s, 0, indices...), ops.Concat(s, axis, gradients...))
}
