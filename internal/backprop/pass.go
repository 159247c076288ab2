package backprop

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// A pass is one walk back along a tape.
type pass struct {
	scope *ops.Scope
	sums  map[ops.Handle]*sum // for each value that depends on a source
	cut   []ops.Handle        // the values that have had pieces, in order
	depth int                 // of the decompositions that it is in
}

// A sum collects a value's gradient. What replicas contribute to a mirrored value is added up on each of them
// first, and across them only when the gradient is needed.
type sum struct {
	total    ops.Handle
	unshared ops.Handle
	pieces   []*pieces // not yet in either
	lookups  []*Call   // of a table, which has none of the above
	ofSource bool
	ofTable  bool
	takesOwn bool // of a mirrored value from which the replicas' own gradients are to go on to the sources
}

func on(s *ops.Scope, h ops.Handle) *ops.Scope {
	if s.Device() == h.Device() {
		return s
	}
	return s.On(h.Device())
}

func (p *pass) run(path []*Call, target ops.Handle) error {
	if s := p.sums[target]; s != nil {
		s.total = ops.FillLike(on(p.scope, target), target, 1)
	}
	if err := p.backThroughSegments(path, nil); err != nil {
		return err
	}
	return p.joinPieces(p.cut)
}

func (p *pass) followAll(records []*Call) (path []*Call) {
	for _, record := range records {
		if call := p.follow(record); call != nil {
			path = append(path, call)
		}
	}
	return path
}

func (p *pass) backAlong(path []*Call) error {
	for _, call := range slices.Backward(path) {
		if err := p.back(call); err != nil {
			return err
		}
	}
	return nil
}

// follow returns the op if a gradient can flow through it to a source.
func (p *pass) follow(record *Call) *Call {
	var call *Call
	for i, operand := range record.Operands {
		if p.sums[operand] == nil || isConstantIn(record.Name, i) {
			continue
		}
		if call == nil {
			call = new(*record)
			call.Wanted = make([]bool, len(record.Operands))
		}
		call.Wanted[i] = true
	}
	for _, result := range record.Results {
		if call != nil && result.DType().IsFloat() && p.sums[result] == nil {
			p.sums[result] = &sum{takesOwn: p.passesOwn(call)}
		}
	}
	return call
}

func (p *pass) back(call *Call) error {
	if err := p.joinPieces(call.Results); err != nil {
		return err
	}
	call.Gradients = p.gradientsOf(call)
	if !hasAny(call.Gradients) {
		return nil
	}
	proper := len(call.Results) - catalog.Of(call.Name).Residuals
	throughResiduals := hasAny(call.Gradients[proper:])
	if throughResiduals {
		proper = len(call.Results)
	}
	for i, result := range call.Results[:proper] {
		if call.Gradients[i].IsZero() {
			call.Gradients[i] = ops.FillLike(on(p.scope, result), result, 0)
		}
	}
	if throughResiduals {
		return p.backThroughDecomposition(call)
	}
	if axis, ok := pieceAxis(call); ok {
		return p.addPiece(call, axis)
	}
	return p.passOn(call)
}

func hasAny(gradients []ops.Handle) bool {
	return slices.ContainsFunc(gradients, func(g ops.Handle) bool { return !g.IsZero() })
}

// passOn adds an op's share to the gradients of its operands.
func (p *pass) passOn(call *Call) error {
	rule := ruleOf(call.Name)
	if rule == nil && isDecomposed(call.Name) {
		return p.backThroughDecomposition(call)
	}
	if rule == nil {
		return errNoRule(call, "")
	}
	gradients, err := p.applyRule(rule, call)
	if err != nil {
		return err
	}
	for i, g := range gradients {
		operand := call.Operands[i]
		switch {
		case g.IsZero() || !call.Wanted[i]:
			continue
		case g.Err() != nil:
			return g.Err()
		case !g.Type().Fits(operand.Type()):
			return tensor.Errorf(tensor.Internal, "the gradient rule of %s gave %v for operand %d, which is %v", call.Name, g.Type(), i, operand.Type())
		}
		p.contribute(operand, g)
	}
	return nil
}

func (p *pass) applyRule(rule Rule, call *Call) (gradients []ops.Handle, err error) {
	defer guard.Recover(&err)
	gradients = rule(on(p.scope, call.Results[0]), call)
	if len(gradients) > len(call.Operands) {
		return nil, tensor.Errorf(tensor.Internal, "the gradient rule of %s gave %d gradients for %d operands", call.Name, len(gradients), len(call.Operands))
	}
	return gradients, nil
}

func (p *pass) contribute(value, gradient ops.Handle) {
	s, into := on(p.scope, value), &p.sums[value].total
	switch {
	case isPerDevice(gradient) && !isPerDevice(value):
		into = &p.sums[value].unshared
	case !isPerDevice(gradient) && isPerDevice(value):
		gradient = vary(s, gradient)
	case p.sums[value].ofSource && step.Handle(value).Sharded():
		gradient = ops.Handle((*step.Scope)(s).Split(step.Handle(gradient)))
	}
	*into = plus(s, *into, gradient)
}

func plus(s *ops.Scope, total, term ops.Handle) ops.Handle {
	switch {
	case total.IsZero():
		return term
	case term.IsZero():
		return total
	}
	return ops.Add(s, total, term)
}

func vary(s *ops.Scope, x ops.Handle) ops.Handle { return ops.Apply(s, "Vary", nil, x) }

func (p *pass) sumsOf(values []ops.Handle) []*sum {
	sums := make([]*sum, len(values))
	for i, value := range values {
		sums[i] = p.sums[value]
	}
	return sums
}

// finish is share for the sums that have no further to go. Where a device shards them, each replica gets only its own rows.
func finish(s *ops.Scope, all []*sum) {
	for _, sum := range all {
		if sum == nil || sum.unshared.IsZero() {
			continue
		}
		scope, whole := on(s, sum.unshared), sum.unshared.Type()
		whole.Kind = customdevice.Mirrored
		if engine := (*step.Scope)(scope); !whole.Ragged() && engine.Shards(whole) {
			sum.total, sum.unshared = plus(scope, sum.total, ops.Handle(engine.SumSharded(step.Handle(sum.unshared)))), ops.Handle{}
		}
	}
	share(s, all)
}

// share adds up what the replicas have contributed to the sums, with one collective for each device.
func share(s *ops.Scope, all []*sum) {
	for i, first := range all {
		if first == nil || first.unshared.IsZero() {
			continue
		}
		scope := on(s, first.unshared)
		var sums []*sum
		var parts []ops.Handle
		for _, sum := range all[i:] {
			if sum != nil && !sum.unshared.IsZero() && sum.unshared.Device() == scope.Device() {
				sums, parts = append(sums, sum), append(parts, sum.unshared)
				sum.unshared = ops.Handle{}
			}
		}
		for j, total := range ops.ApplyN(scope, len(parts), "AllReduce", customdevice.Attrs{"reduction": "sum"}, parts...) {
			sums[j].total = plus(scope, sums[j].total, total)
		}
	}
}

// collect returns each source's gradient, summed over its reads.
func (p *pass) collect(reads [][]ops.Handle) []ops.Handle {
	finish(p.scope, p.sumsOf(slices.Concat(reads...)))
	gradients := make([]ops.Handle, len(reads))
	for i, handles := range reads {
		for _, h := range handles {
			gradients[i] = plus(on(p.scope, h), gradients[i], p.sums[h].total)
		}
	}
	return gradients
}
