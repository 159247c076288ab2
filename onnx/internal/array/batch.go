package array

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/span"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// A batch is the examples of a run, if they are not simply stored as the model sees them.
type batch struct {
	seen, actual int        // how many there are for the model, and in truth
	fixed        bool       // the model sees that number whatever the truth
	input        ops.Handle // has a row for each of a replica's examples
	zeros        ops.Handle // an int64 for each of those; made when it is first needed
	empty        bool       // a sharded input has no rows at all
}

// isRepeated reports whether the model is applied to other than its own number of examples. That is sound only while no
// example bears on another, and none is treated specially.
func (b batch) isRepeated() bool { return b.seen != b.actual }

// A placement says that an axis runs through [outer, examples, inner], in that order. The zero placement is none.
type placement struct{ axis, outer int }

func (p placement) exists() bool     { return p.outer > 0 }
func (p placement) on(axis int) bool { return p.exists() && p.axis == axis }

// HasExamples reports whether the array is divided among the replicas, or repeated for another batch size.
func (a Array) HasExamples() bool { return a.examples.exists() }

// Input returns the array of a handle that may be sharded. The model sees the length that it fixes for axis 0, unless that is -1.
func (e *Env) Input(h ops.Handle, fixed int) Array {
	Check(h.Err())
	t, rows, seen := h.Type(), step.Handle(h).Rows(), fixed
	if fixed < 0 {
		seen = rows
	}
	sharded := t.Kind == customdevice.PerDevice
	shape := must(h.Shape())
	if len(shape) == 0 || !sharded && seen == shape[0] {
		Require(!sharded, "it is a per-device scalar; shard inputs along axis 0, or pass the same value to all replicas")
		return e.Mirrored(h)
	}
	Require(!slices.Contains(shape[1:], -1), "it is %v; its parts may differ only along axis 0, so pad them to one length", t)
	shape = slices.Clone(shape)
	shape[0] = seen
	if seen == 0 {
		e.batch.empty = true
		return e.Known(must(tensor.Zeros(t.DType, shape...)))
	}
	if e.batch.input.IsZero() {
		e.batch = batch{seen: seen, actual: rows, fixed: fixed >= 0, input: h}
	}
	if seen != e.batch.seen || !SameRows(h, e.batch.input) {
		Require(seen == rows, "it is %v, and another input is %v; give them the same examples, sharded alike", t, e.batch.input.Type())
		return e.Mirrored(parallel.AllGather(e.Scope, h))
	}
	return Array{e, data{handle: h}, shape, Axes(0, len(shape)), placement{0, 1}}.checked()
}

// SameRows reports whether two values have an axis 0, and are sharded alike along it.
func SameRows(a, b ops.Handle) bool {
	if len(a.Type().Shape()) == 0 {
		return false
	}
	for part := range step.Handle(a).Parts() {
		if a.Type().ShapeOn(part)[0] != b.Type().ShapeOn(part)[0] {
			return false
		}
	}
	return a.Type().Kind == b.Type().Kind
}

// Measure returns the shape for a model that asks for it, and so may compute with the size of a micro-batch.
func (a Array) Measure() tensor.Shape {
	if a.examples.exists() && !a.env.batch.fixed {
		span.NoteRows(step.Handle(a.env.batch.input))
	}
	return a.Shape()
}

// Output returns the handle of an array. If it has a row for each example it is sharded like the inputs, and else whole.
func (a Array) Output() ops.Handle {
	b := a.env.batch
	switch {
	case a.examples == placement{0, 1}:
	case a.examples.exists() && b.isRepeated():
		a = a.joined()
	case a.examples.exists():
		a = a.whole()
	}
	if b.seen > 0 && !a.examples.exists() && a.Rank() > 0 && a.shape[0] == b.seen && !b.isRepeated() {
		a = a.divided(placement{0, 1})
	}
	h := a.dense().OnDevice().data.handle
	if b.empty && a.Rank() > 0 && a.shape[0] == 0 {
		return parallel.Vary(a.env.Scope, h)
	}
	return h
}

// Mirror returns the handle of the whole array.
func (a Array) Mirror() ops.Handle { return a.whole().dense().OnDevice().data.handle }

// whole gives every replica all the examples. It is the last resort of any op that mixes them.
func (a Array) whole() Array {
	if !a.examples.exists() {
		return a
	}
	a.env.requireOwnSize("mixes the examples of the batch")
	return a.joined()
}

// joined returns the array for the actual number of examples, on every replica.
func (a Array) joined() Array {
	axis := a.examples.axis
	rows := a.withExamplesApart().MoveAxis(axis+1, 0).dense().data.handle
	if rows.Type().Kind == customdevice.PerDevice {
		rows = parallel.AllGather(a.env.Scope, rows)
	}
	return a.env.Mirrored(rows).MoveAxis(0, axis+1).Merge(axis, axis+3)
}

// withExamplesApart cuts the axis of the examples into [outer, examples, inner].
func (a Array) withExamplesApart() Array {
	return a.reshape(a.shapeApart(a.examples), placement{a.examples.axis + 1, 1})
}

func (a Array) shapeApart(at placement) tensor.Shape {
	seen := a.env.batch.seen
	return slices.Concat(a.shape[:at.axis], []int{at.outer, seen, a.shape[at.axis] / (at.outer * seen)}, a.shape[at.axis+1:])
}

func (e *Env) requireOwnSize(what string) {
	Require(!e.batch.isRepeated(), "it %s, and the model fixes their number at %d, not %d; "+
		"export it with a free batch axis (dynamic_axes or dynamic_shapes), or give it batches of %[2]d", what, e.batch.seen, e.batch.actual)
}

// divided undoes whole: each replica takes its examples' part of an axis.
func (a Array) divided(at placement) Array {
	e, length := a.env, a.shape[at.axis]
	apart := a.reshape(a.shapeApart(at), placement{}).compacted([]int{at.axis + 1})
	first := e.exampleZeros()
	if a.Len() == 0 || apart.storedDim(at.axis+1) == 1 {
		apart.shape = apart.Shape()
		apart.shape[at.axis+1] = 1
		apart = apart.checked()
	} else {
		e.requireOwnSize("treats each example of the batch in its own way")
		first = e.exampleIndices()
	}
	inner := apart.shape[at.axis+2]
	a = apart.Merge(at.axis, at.axis+3).filled([]int{at.axis})
	s, place := e.Scope, slices.Index(a.order, at.axis)
	starts := ops.Slice(s, ops.Reshape(s, ops.Iota(s, a.shape[at.axis]), at.outer, -1, inner), 1, 0, 1)
	indices := ops.Add(s, starts, ops.ExpandDims(s, ops.Scale(s, first, float64(inner)), 1))
	a.data = data{handle: ops.Gather(s, a.OnDevice().data.handle, place, ops.Reshape(s, indices, -1))}
	Check(s.Err())
	a.shape, a.examples = a.Shape(), at
	a.shape[at.axis] = length
	return a
}

func (e *Env) exampleZeros() ops.Handle {
	if b, s := &e.batch, e.Scope; b.zeros.IsZero() {
		columns := ops.ExpandDims(s, b.input, 1)
		none := ops.Cast(s, ops.Slice(s, columns, 1, 0, 0), tensor.Int64)
		b.zeros = ops.Sum(s, none, Axes(1, len(none.Type().Shape()))...)
	}
	return e.batch.zeros
}

// exampleIndices returns where each of a replica's examples lies in the whole batch.
func (e *Env) exampleIndices() ops.Handle {
	like := e.exampleZeros()
	offsets := driver.IR(like.Type()).Offsets(step.Handle(like).Replicas())
	return ops.Apply(e.Scope, catalog.Own("OwnRows"), customdevice.Attrs{"offsets": offsets}, ops.Iota(e.Scope, e.batch.actual), like)
}

// examplesIn returns where the examples lie in another shape, or none if they are cut across two of its axes.
func (a Array) examplesIn(shape tensor.Shape) (found placement) {
	if !a.examples.exists() {
		return placement{}
	}
	before, seen := a.shape[:a.examples.axis].Len()*a.examples.outer, a.env.batch.seen
	for axis, length := range shape {
		start := shape[:axis].Len()
		if before%start != 0 || start*length%(before*seen) != 0 {
			continue
		}
		// A single example fits on both sides of the border between two axes. Either is sound, but ops mix along some.
		// Best is an axis of its own, then the later one, as in [batch·heads], but not the last, which holds features.
		if length == 1 {
			return placement{axis, 1}
		}
		if !found.exists() || axis < len(shape)-1 {
			found = placement{axis, before / start}
		}
	}
	return found
}

// Random draws uniform or normal values of the array's shape. Each example's depend on its place in the batch alone.
func (a Array) Random(dtype tensor.DType, normal bool) Array {
	draw := ops.RandomUniform
	if normal {
		draw = ops.RandomNormal
	}
	if !a.examples.exists() {
		a.env.requireOwnSize("draws random values for the examples of the batch")
		return a.env.Mirrored(draw(a.env.scope(), ops.Fill(a.env.scope(), dtype, 0, a.shape...)))
	}
	apart := a.Cast(dtype).withExamplesApart()
	order := moved(Axes(0, apart.Rank()), apart.examples.axis, 0)
	values := apart.Transpose(order...).dense()
	values.data = data{handle: draw(a.env.Scope, values.data.handle)}
	Check(values.data.handle.Err())
	return values.Transpose(Inverse(order)...).Merge(a.examples.axis, a.examples.axis+3)
}
