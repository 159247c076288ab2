package nn

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// An AttendOption configures one call of an attention layer. An option that is given the zero Handle or nil does nothing.
//
// A query sees only the keys that every mask allows. If there are none, its result is the bias of the output projection.
type AttendOption func(*mixing)

// WithPaddingMask takes a mask of shape [examples, keys], which is true or not 0 for real keys. That is the attention_mask of
// transformers, and the opposite of PyTorch's key_padding_mask.
func WithPaddingMask(mask ops.Handle) AttendOption { return func(m *mixing) { m.padding = mask } }

// WithMask takes a mask that broadcasts to [examples, heads, queries, keys]. A bool mask is true where a query may see a key,
// and a float mask is added to the scores.
func WithMask(mask ops.Handle) AttendOption { return func(m *mixing) { m.mask = mask } }

// WithCache appends the call's keys and values to a cache, and attends to all that the cache holds. Positions continue from
// the cache's length. The key axis of any mask must then be as long as the cache's capacity.
func WithCache(cache *KVCache) AttendOption { return func(m *mixing) { m.cache = cache } }

// WithPositions gives the layer's [Rotary] the positions of the call's queries and keys, as packed sequences need. Their shape
// is [positions] or [examples, positions]. By default they count from 0, or from the length of the cache.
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
	if err := s.Err(); err != nil {
		return s.Fail("Attention", err)
	}
	queries = forEachExample(s, queries, keys)
	if err := m.check(queries, keys); err != nil {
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
		m.restrict(s, m.realKeys(s))
	}
	if m.dropout != 0 && isTraining(s, "Attention") {
		options = append(options, ops.WithDropout(m.dropout))
	}
	keys, values = forEachExample(s, keys, queries), forEachExample(s, values, queries)
	mixed := ops.Attention(s, queries, keys, values, append(options, ops.WithMask(m.mask))...)
	return ops.Reshape(s, mixed, -1, mixed.Dim(1), mixed.Dim(2)*mixed.Dim(3))
}

// forEachExample repeats an x of one example for each of the other's, as for a shared query or memory.
func forEachExample(s *ops.Scope, x, other ops.Handle) ops.Handle {
	matches := func(x, other tensor.Shape) bool { return x[0] == other[0] || other[0] == 1 }
	stretches := func(x, other tensor.Shape) bool { return matches(x, other) || x[0] == 1 }
	if x.Err() != nil || other.Err() != nil || onEachReplica(x, other, matches) || !onEachReplica(x, other, stretches) {
		return x
	}
	for axis := 1; axis < 4; axis++ {
		other = ops.Slice(s, other, axis, 0, 1)
	}
	return ops.Mul(s, x, ops.FillLike(s, other, 1))
}

// check refuses options that would be ignored or misread.
func (m *mixing) check(queries, keys ops.Handle) error {
	switch {
	case m.rotary == nil && !m.positions.IsZero():
		return invalid.Argument("positions are given, but the layer has no Rotary to use them; set one, or leave out nn.WithPositions")
	case m.cache != nil && (m.causal || m.rotary != nil) && queries.Dim(1) != keys.Dim(1):
		return invalid.Argument("there are %d queries for %d new keys; the cache has the earlier keys, so give only the new positions as both inputs",
			queries.Dim(1), keys.Dim(1))
	case m.cache == nil:
		return m.checkMasks(queries, keys.Dim(1), "keys")
	}
	if err := m.cache.check(); err != nil {
		return err
	}
	return m.checkMasks(queries, m.cache.Keys.Type().Shape()[1], "places of the cache")
}

// checkMasks comes before the masks are combined, which would fail in the terms of other ops.
func (m *mixing) checkMasks(queries ops.Handle, keys int, what string) error {
	isPadding := func(q, mask tensor.Shape) bool {
		return len(mask) == 2 && (mask[0] == q[0] || mask[0] == 1) && mask[1] == keys
	}
	if m.padding.Err() == nil && !onEachReplica(queries, m.padding, isPadding) {
		return invalid.Argument("the padding mask is %v; it must be [examples, %d %s], and sharded like the input", m.padding.Type(), keys, what)
	}
	if m.mask.DType().IsInteger() {
		return invalid.Argument("the mask is %v; cast it to bool, or to %v if it is to be added to the scores", m.mask.DType(), queries.DType())
	}
	isMask := func(q, mask tensor.Shape) bool { return broadcasts(mask, tensor.Shape{q[0], q[2], q[1], keys}) }
	if m.mask.Err() == nil && !onEachReplica(queries, m.mask, isMask) {
		return invalid.Argument("the mask is %v, which does not broadcast to [examples, %d heads, %d queries, %d %s]; give it a length of 1 along "+
			"the axes that it lacks, or give one of [examples, keys] to nn.WithPaddingMask", m.mask.Type(), queries.Dim(2), queries.Dim(1), keys, what)
	}
	return nil
}

func broadcasts(from, to tensor.Shape) bool {
	return len(from) <= len(to) && slices.EqualFunc(from, to[len(to)-len(from):], func(a, b int) bool { return a == b || a == 1 })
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
func (m *mixing) realKeys(s *ops.Scope) ops.Handle {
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
	default:
		m.mask = ops.And(s, m.mask, visible)
	}
}
