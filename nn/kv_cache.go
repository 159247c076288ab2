package nn

import (
	"cmp"
	"fmt"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// A KVCache holds the keys and values that one attention layer has made so far, so that decoding takes only the new positions.
// Its size is fixed and its length is a variable, so all steps with as many new positions share one trace.
type KVCache struct {
	Keys, Values *variable.Variable // [examples, capacity, heads, size], with zeros from the length on
	Length       *variable.Variable // an int64
}

// NewKVCache makes an empty cache for capacity positions, as the variables name.keys, name.values and name.length. The heads
// and their size are those of the layer's keys. The examples are divided among the replicas as [parallel.Shard] divides them.
//
// A cache is not part of a model's weights, so make it in the decoder of [Generate], or in a [Build] of its own.
func NewKVCache(b *Builder, name string, examples, capacity, heads, size int) *KVCache {
	if min(examples, capacity, heads, size) < 0 {
		b.err = cmp.Or(b.err, invalid.Argument("cache %q is for %d examples, %d positions and %d heads of size %d; none may be negative", name, examples, capacity, heads, size))
	}
	return &KVCache{
		Keys:   b.shardedState(name+".keys", examples, capacity, heads, size),
		Values: b.shardedState(name+".values", examples, capacity, heads, size),
		Length: b.State(name+".length", nil, tensor.Int64),
	}
}

// shardedState makes a per-device variable of float32 zeros, with a row of the given shape for each example.
func (b *Builder) shardedState(name string, examples int, row ...int) *variable.Variable {
	if !b.claim(name) {
		return nil
	}
	var zeros ops.Handle
	err := ops.Run(b.ctx, b.device, func(s *ops.Scope) error {
		rows, err := tensor.Zeros(tensor.Float32, examples, 1, 1, 1)
		if err == nil {
			zeros = s.Keep(ops.Add(s, parallel.Shard(s, rows), ops.Fill(s, tensor.Float32, 0, row...)))
		}
		return err
	})
	if err != nil {
		b.err = fmt.Errorf("state %q: %w", name, err)
		return nil
	}
	defer zeros.Release()
	return b.add(name, zeros, variable.WithValuePerDevice(), variable.WithoutTraining())
}

func (c *KVCache) check() error {
	if c == nil || checkMade(c.Keys, c.Values, c.Length) != nil {
		return invalid.Argument("the cache is nil or has no state; make it with nn.NewKVCache")
	}
	return checkAxes(c.Keys, "examples", "capacity", "heads", "size")
}

// Positions returns the int64 positions that the next count keys will have. With [KVCache.Append], it lets an attention layer
// of your own use the cache.
func (c *KVCache) Positions(s *ops.Scope, count int) ops.Handle {
	if err := c.check(); err != nil {
		return s.Fail("KVCache", err)
	}
	return ops.Add(s, c.Length.Read(s), ops.Iota(s, count))
}

// Append stores keys and values of shape [examples, positions, heads, size] after the earlier ones, and returns the whole
// cache, with zeros past its length. The step fails if they do not fit.
func (c *KVCache) Append(s *ops.Scope, keys, values ops.Handle) (allKeys, allValues ops.Handle) {
	if err := c.check(); err != nil {
		failed := s.Fail("KVCache", err)
		return failed, failed
	}
	allKeys, allValues = c.Keys.Read(s), c.Values.Read(s)
	if s.Err() == nil && (!ops.Slice(s, keys, 1, 0, 0).Type().Fits(ops.Slice(s, allKeys, 1, 0, 0).Type()) || keys.Dim(1) < 0) {
		s.Fail("KVCache", invalid.Argument("the keys are %v and the cache %v; they may differ only in their positions, so size it for this layer, "+
			"and shard the input if there are several replicas", keys.Type(), allKeys.Type()))
	}
	positions, capacity := c.Positions(s, keys.Dim(1)), allKeys.Dim(1)
	assertBelow(s, positions, capacity, fmt.Sprintf("the cache has room for the new positions; make it for more than %d, or Reset it", capacity))
	allKeys, allValues = ops.ScatterAdd(s, allKeys, 1, positions, keys), ops.ScatterAdd(s, allValues, 1, positions, values)
	c.Keys.Assign(s, allKeys)
	c.Values.Assign(s, allValues)
	c.Length.AssignAdd(s, ops.Fill(s, tensor.Int64, float64(keys.Dim(1))))
	return allKeys, allValues
}

// Reset empties the cache, for new sequences.
func (c *KVCache) Reset(s *ops.Scope) {
	if err := c.check(); err != nil {
		s.Fail("KVCache", err)
		return
	}
	for _, v := range []*variable.Variable{c.Keys, c.Values, c.Length} {
		v.Assign(s, ops.FillLike(s, v.Read(s), 0))
	}
}
