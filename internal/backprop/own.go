package backprop

import (
	"slices"

	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/ops"
)

// A walk back adds up the replicas' gradients at the first mirrored value that it meets, which may be a weight's transpose
// and not the weight. A caller that does the adding itself needs them apart as far as the sources. Built-in rules are linear
// in the gradient, so each replica can take its own through them.

// Own is [Partial.Total], but leaves it to the caller to add up the gradients of the mirrored sources on the scope's device.
// Each of those is per-device, and its sum over the replicas is what Total gives, to rounding. One to which the replicas
// have nothing of their own to add is mirrored, as it is from Total.
func (p Partial) Own(s *ops.Scope) (total ops.Handle, gradients []ops.Handle) {
	rest, own := slices.Clone(p), map[int]ops.Handle{}
	for source := range len(p)/2 - 1 {
		pair := rest[2*source+2:][:2]
		if !pair[1].IsZero() && pair[1].Device() == s.Device() {
			own[source] = (&sum{total: pair[0], unshared: pair[1]}).own(s)
			clear(pair)
		}
	}
	total, gradients = rest.Total(s)
	for source := range gradients {
		if g, ok := own[source]; ok {
			gradients[source] = g
		}
	}
	return total, gradients
}

// own returns each replica's term of the sum. What has been added up already counts once, on the first.
func (m *sum) own(s *ops.Scope) ops.Handle {
	if m.total.IsZero() {
		return m.unshared
	}
	s = on(s, m.total)
	return plus(s, m.unshared, ops.Where(s, isFirstReplica(s), m.total, ops.Scalar(s, m.total, 0)))
}

func isFirstReplica(s *ops.Scope) ops.Handle {
	replica := ops.Apply(s, "DeviceIndex", nil)
	return ops.Equal(s, replica, ops.Scalar(s, replica, 0))
}

// passesOwn reports whether each replica can take its own gradient back through an op, and on to the sources.
func (p *pass) passesOwn(call *Call) bool {
	for i, operand := range call.Operands {
		if call.Wanted[i] && (!p.sums[operand].takesOwn || operand.Device() != call.Results[0].Device()) {
			return false
		}
	}
	return !catalog.Of(call.Name).HasEffect() && !slices.ContainsFunc(call.Results, isPerDevice)
}

// gradientsOf returns those of an op's results, with zero Handles where there are none.
func (p *pass) gradientsOf(call *Call) []ops.Handle {
	sums := p.sumsOf(call.Results)
	own := slices.ContainsFunc(sums, func(m *sum) bool { return m != nil && !m.unshared.IsZero() }) && p.passesOwn(call)
	if !own {
		share(p.scope, sums)
	}
	gradients := make([]ops.Handle, len(sums))
	for i, m := range sums {
		switch {
		case m == nil:
		case own:
			gradients[i] = m.own(p.scope)
		default:
			gradients[i] = m.total
		}
	}
	return gradients
}
