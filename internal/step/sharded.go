package step

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/shard"
)

// A sharded value is a mirrored one of which each replica holds only some rows. Its handle has the type of the whole, and its
// buffer is the per-device parts. An op either works on the parts, or is given the whole (gathered.go). Observers hear only of
// the op that was asked for. So sharding can change what a step needs of memory and of the network, and nothing else.

// A sharding describes the buffer of a sharded value. It never changes.
type sharding struct {
	parts customdevice.Type
	fill  customdevice.Attrs // of a Fill that gives the whole, if one does
}

// bufferType returns the type that devices know the value by.
func (v *value) bufferType() customdevice.Type {
	if v.sharding != nil {
		return v.sharding.parts
	}
	return v.typ
}

// Sharded reports whether each replica holds only some rows of a mirrored value.
func (h Handle) Sharded() bool { return h.value != nil && h.value.sharding != nil }

// MarkSharded makes a handle to per-device parts stand for their whole. Nobody else may have seen it.
func (h Handle) MarkSharded(whole customdevice.Type) Handle {
	if v := h.value; h.Err() == nil {
		v.typ, v.sharding = whole, &sharding{parts: v.typ}
	}
	return h
}

// MarkHeld records that each replica's indices name only rows that it holds, in a table of which replica i holds rows[i].
// The mark changes no result: it spares sending the indices to their holders. Nobody else may have seen the handle.
func (h Handle) MarkHeld(rows []int) {
	if h.Err() == nil {
		h.value.held = &rows
	}
}

// Held returns what [Handle.MarkHeld] was given, or nil.
func (h Handle) Held() []int {
	if h.value == nil || h.value.held == nil {
		return nil
	}
	return *h.value.held
}

// Shards reports whether the scope's device shards the variables and gradients of a type.
func (s *Scope) Shards(t customdevice.Type) bool {
	return s.Device() != nil && driver.Shards(s.Device(), t)
}

// onParts returns the scope in which a sharded operand stands for its parts, and which nobody observes.
func (s *Scope) onParts() *Scope {
	derived := *s
	derived.seesParts = true
	return &derived
}

// PartsOf returns the per-device parts of a sharded value. No gradient flows through them.
func (s *Scope) PartsOf(x Handle) Handle {
	return s.On(x.Device()).onParts().apply(customdevice.OpAlias, nil, x)
}

// FromParts undoes [Scope.PartsOf].
func (s *Scope) FromParts(parts Handle, whole customdevice.Type) Handle {
	return s.PartsOf(parts).MarkSharded(whole)
}

// Split returns a mirrored value, of a type that the device [Scope.Shards], as a sharded one.
func (s *Scope) Split(x Handle) Handle {
	if x.Sharded() || x.Err() != nil {
		return x
	}
	split := s.onParts().ownBlocks(x).MarkSharded(x.Type())
	s.report(customdevice.OpAlias, nil, x, split)
	return split
}

// Whole undoes [Scope.Split].
func (s *Scope) Whole(x Handle) Handle {
	if !x.Sharded() || x.Err() != nil {
		return x
	}
	whole := s.onParts().apply(customdevice.OpAlias, nil, s.wholeOf(x, s.line()))
	s.report(customdevice.OpAlias, nil, x, whole)
	return whole
}

func (s *Scope) ownBlocks(x Handle) Handle {
	return s.apply(catalog.Own("OwnBlocks"), customdevice.Attrs{"block": shard.BlockRows(x.Type().Shape())}, x)
}

// SumSharded is an all-reduce by sum whose result, of a type that the device [Scope.Shards], is sharded.
func (s *Scope) SumSharded(x Handle) Handle {
	whole := customdevice.NewType(x.Type().DType, x.Type().Shape())
	attrs := customdevice.Attrs{"reduction": "sum", "block": shard.BlockRows(whole.Shape())}
	sum := s.onParts().apply("ReduceScatter", attrs, x).MarkSharded(whole)
	s.report("AllReduce", customdevice.Attrs{"reduction": "sum"}, x, sum)
	return sum
}

// report tells observers of an op that other ops have stood in for.
func (s *Scope) report(op string, attrs customdevice.Attrs, operand, result Handle) {
	if result.Err() == nil {
		s.notify(s.step.currentObservers(), op, attrs, []Handle{operand}, []Handle{result}, s.line())
	}
}

// issueSharded is the rest of tryIssue, for an op that has a sharded operand.
func (s *Scope) issueSharded(results []Handle, name string, op *resolved, attrs customdevice.Attrs, operands []Handle, line string, inferred bool) error {
	inner := s.onParts()
	if made := inner.tryOnParts(len(results), op, attrs, operands); made != nil {
		copy(results, made)
	} else if _, err := inner.execute(name, op, attrs, s.wholes(op, attrs, operands, line), results, line, inferred); err != nil {
		return err
	}
	if err := s.Err(); err != nil {
		return err
	}
	s.notify(s.step.currentObservers(), op.def.Name, attrs, operands, results, line)
	return nil
}

// tryOnParts returns nil if the op needs its operands whole, or is not sound.
func (s *Scope) tryOnParts(count int, op *resolved, attrs customdevice.Attrs, operands []Handle) (results []Handle) {
	record := op.record
	if record.CrossesDevices() || count != 1 {
		return nil
	}
	types := make([]customdevice.Type, len(operands))
	for i, h := range operands {
		types[i] = h.Type()
	}
	whole, err := op.infer(attrs, types, s.target.site.Replicas)
	if err != nil || len(whole) != count {
		return nil
	}
	if record.Loop != nil || record.View || record.Literal {
		results = s.elementwiseOnParts(op, attrs, operands, whole[0])
	} else {
		results = s.expandOnParts(record, attrs, operands)
	}
	if len(results) == 0 {
		return nil
	}
	if whole[0].Kind == customdevice.Mirrored && results[0].Type().Kind == customdevice.PerDevice {
		results[0].MarkSharded(whole[0])
	}
	if record.Literal && results[0].Sharded() {
		results[0].value.sharding.fill = customdevice.Attrs{"dtype": whole[0].DType, "shape": []int(whole[0].Shape()), "value": attrs.Float("value")}
	}
	return results
}

func (s *Scope) elementwiseOnParts(op *resolved, attrs customdevice.Attrs, operands []Handle, whole customdevice.Type) []Handle {
	shape := whole.Shape()
	isAlike := func(h Handle) bool { return h.Type().Shape().Equal(shape) }
	isAwkward := func(h Handle) bool { // it has rows of its own, and they cannot be divided as the result's are
		own := h.Type().Shape()
		return !isAlike(h) && (h.Sharded() || len(own) == len(shape) && own[0] != 1)
	}
	switch {
	case whole.Kind == customdevice.PerDevice || slices.ContainsFunc(operands, isAwkward) || op.record.View && !operands[0].Sharded():
		return nil
	case op.record.View && op.record.Effect != catalog.Notice: // its attributes may have the shape of the whole
		return []Handle{s.apply(customdevice.OpAlias, nil, operands[0])}
	}
	parts := slices.Clone(operands)
	for i, h := range parts {
		if isAlike(h) && !h.Sharded() {
			parts[i] = s.ownBlocks(h)
		}
	}
	return []Handle{s.apply(op.def.Name, attrs, parts...)}
}

func (s *Scope) expandOnParts(record *catalog.Op, attrs customdevice.Attrs, operands []Handle) []Handle {
	c := catalog.ShardedCall{Attrs: ir.Attrs(attrs), Replicas: s.target.site.Replicas}
	for _, h := range operands {
		c.Operands = append(c.Operands, ir.Value{Type: driver.IR(h.value.bufferType()), Ref: h})
		c.Sharded = append(c.Sharded, h.Sharded())
	}
	return HandlesOf(record.ExpandOnShards(Emitter{s}, c))
}
