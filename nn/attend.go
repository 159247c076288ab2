package nn

import (
	"cmp"
	"math"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// An AttendOption configures one call of an attention layer. With the zero Handle or nil, it does nothing.
//
// A query sees only the keys that every mask allows. If there are none, it mixes no values and gives the output's bias.
type AttendOption func(*mixing)

// WithPaddingMask takes a mask of shape [examples, keys], which is true or not 0 for real keys. That is the attention_mask of
// transformers, and the opposite of PyTorch's key_padding_mask.
func WithPaddingMask(mask ops.Handle) AttendOption { return func(m *mixing) { m.padding = mask } }

// WithMask takes a mask as [ops.WithMask] does.
func WithMask(mask ops.Handle) AttendOption { return func(m *mixing) { m.mask = mask } }

// WithCache appends the call's keys and values to a cache, and attends to all that it holds. Positions go on from its length.
// Masks then have a key for each place of its capacity.
func WithCache(cache *KVCache) AttendOption { return func(m *mixing) { m.cache = cache } }

// WithPositions sets the positions that [Rotary.At] gives the call's queries and keys, as for packed sequences.
func WithPositions(positions ops.Handle) AttendOption {
	return func(m *mixing) { m.positions = positions }
}

// mixing is what an attention layer does between its projections.
type mixing struct {
	causal  bool
	dropout float64
	rotary  *Rotary

	padding, mask, positions ops.Handle
	cache                    *KVCache
}

func newMixing(causal bool, dropout float64, rotary *Rotary, options []AttendOption) *mixing {
	m := &mixing{causal: causal, dropout: dropout, rotary: rotary}
	option.Apply(m, options)
	return m
}

// mix takes [examples, positions, heads, size], and returns [examples, positions, features].
func (m *mixing) mix(s *ops.Scope, queries, keys, values ops.Handle) ops.Handle {
	if err := cmp.Or(s.Err(), m.check(queries, keys)); err != nil {
		return s.Fail("Attention", err)
	}
	if m.rotary != nil {
		queries, keys = m.rotated(s, queries), m.rotated(s, keys)
	}
	var options []ops.AttentionOption
	if m.cache != nil {
		last := m.cache.Positions(s, queries.Dim(1))
		keys, values = m.cache.Append(s, keys, values)
		if !m.causal {
			last = ops.Sub(s, m.cache.Length.Read(s), ops.Scalar(s, last, 1))
		}
		m.restrict(s, ops.LessEqual(s, ops.Iota(s, keys.Dim(1)), ops.ExpandDims(s, last, -1)))
	} else if m.causal {
		options = append(options, ops.WithCausalMask())
	}
	if !m.padding.IsZero() {
		m.restrict(s, m.realKeys(s, keys))
	}
	if m.dropout != 0 && isTraining(s, "Attention") {
		options = append(options, ops.WithDropout(m.dropout))
	}
	mixed := ops.Attention(s, queries, keys, values, append(options, ops.WithMask(m.mask))...)
	return ops.Reshape(s, mixed, -1, mixed.Dim(1), mixed.Dim(2)*mixed.Dim(3))
}

// check refuses options that would be ignored or misread.
func (m *mixing) check(queries, keys ops.Handle) error {
	switch {
	case m.rotary == nil && !m.positions.IsZero():
		return invalid.Argument("positions are given, but the layer has no Rotary to use them; set one, or leave out nn.WithPositions")
	case m.cache != nil && (m.causal || m.rotary != nil) && queries.Dim(1) != keys.Dim(1):
		return invalid.Argument("there are %d queries for %d new keys; the cache has the earlier keys, so give only the new positions as both inputs",
			queries.Dim(1), keys.Dim(1))
	}
	return nil
}

func (m *mixing) rotated(s *ops.Scope, x ops.Handle) ops.Handle {
	switch {
	case !m.positions.IsZero():
		return m.rotary.At(s, x, m.positions)
	case m.cache != nil:
		return m.rotary.At(s, x, m.cache.Positions(s, x.Dim(1)))
	}
	return m.rotary.Forward(s, x)
}

// realKeys returns the padding mask as bools beside the scores.
func (m *mixing) realKeys(s *ops.Scope, keys ops.Handle) ops.Handle {
	if m.padding.Err() == nil && (len(m.padding.Type().Shape()) != 2 || m.padding.Dim(1) != keys.Dim(1)) {
		return s.Fail("Attention", invalid.Argument("the padding mask is %v; it must be [examples, %d keys]", m.padding.Type(), keys.Dim(1)))
	}
	if m.padding.DType() != tensor.Bool {
		ops.Assert(s, ops.LessEqual(s, ops.Scalar(s, m.padding, 0), m.padding), "a padding mask is not negative; give one that is added to the scores to nn.WithMask")
	}
	return ops.ExpandDims(s, ops.Cast(s, m.padding, tensor.Bool), 1, 2)
}

// restrict hides from the mask whatever is not visible.
func (m *mixing) restrict(s *ops.Scope, visible ops.Handle) {
	switch {
	case m.mask.IsZero():
		m.mask = visible
	case m.mask.DType().IsFloat():
		m.mask = ops.Where(s, visible, m.mask, ops.Scalar(s, m.mask, math.Inf(-1)))
	case m.mask.DType() == tensor.Bool: // ops.Attention refuses any other type
		m.mask = ops.And(s, m.mask, visible)
	}
}
