package operator

import (
	"cmp"
	"math"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func attentionOperators() []*Operator {
	return []*Operator{
		{
			Name: "Attention", Inputs: "Q K V attn_mask? past_key? past_value? nonpad_kv_seqlen?", Outputs: 4,
			Attributes: "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision", Compute: widened(attention),
			Note: "a query that sees no key gives zeros",
		},
		{Name: "RotaryEmbedding", Inputs: "X =cos_cache =sin_cache position_ids?", Attributes: "interleaved num_heads rotary_embedding_dim", Compute: widened(one(rotary))},
		{
			Name: "LinearAttention", Inputs: "query key value past_state? decay? beta?", Outputs: 2,
			Attributes: "chunk_size kv_num_heads q_num_heads scale update_rule", Compute: linearAttention, Note: "runs position by position",
		},
	}
}

// headsFirst returns [examples, heads, positions, size], given that or [examples, positions, heads·size].
func headsFirst(n *Node, x Array, heads string) Array {
	if x.Rank() == 3 {
		return x.Cut(2, n.Positive(heads), -1).MoveAxis(2, 1)
	}
	require(x.Rank() == 4, "an input is %v, and must have 3 axes or 4", x)
	return x
}

// like undoes headsFirst.
func like(y, x Array) Array {
	if x.Rank() == 3 {
		return y.MoveAxis(1, 2).Merge(2, 4)
	}
	return y
}

// forEachQueryHead repeats the heads of keys or values.
func forEachQueryHead(x Array, heads int) Array {
	require(x.Dim(1) > 0 && heads%x.Dim(1) == 0, "%d heads of keys do not divide %d heads of queries", x.Dim(1), heads)
	return repeated(x, 2, heads/x.Dim(1)).Merge(1, 3)
}

// attend is ops.Attention for arrays whose heads come first. The mask may be zero.
func attend(queries, keys, values, mask Array, options ...ops.AttentionOption) Array {
	in, signature := []Array{queries.MoveAxis(1, 2), keys.MoveAxis(1, 2), values.MoveAxis(1, 2)}, "n,n,n->n"
	if !mask.IsZero() {
		in, signature = append(in, mask.WithRank(4)), "n,n,n,nhqk*->n"
	}
	return array.One(signature, func(s *ops.Scope, in []ops.Handle) ops.Handle {
		if len(in) > 3 {
			return ops.Attention(s, in[0], in[1], in[2], append(slices.Clip(options), ops.WithMask(in[3]))...)
		}
		return ops.Attention(s, in[0], in[1], in[2], options...)
	}, in...).MoveAxis(2, 1)
}

// additive turns a mask of bools into one that is added to scores like x.
func additive(mask, x Array) Array {
	if mask.DType() == tensor.Bool {
		return mask.Where(x.Scalar(0), x.Scalar(math.Inf(-1)))
	}
	return mask.Cast(x.DType())
}

// withMask adds a mask to an additive one, which may be zero.
func withMask(bias, mask, x Array) Array {
	if bias.IsZero() {
		return additive(mask, x)
	}
	return bias.Add(additive(mask, x))
}

func attention(n *Node, in []Array) []Array {
	queries, keys, values := headsFirst(n, in[0], "q_num_heads"), headsFirst(n, in[1], "kv_num_heads"), headsFirst(n, in[2], "kv_num_heads")
	past := 0
	if !in[4].IsZero() || !in[5].IsZero() {
		require(!in[4].IsZero() && !in[5].IsZero(), "it needs past_key and past_value together")
		past = in[4].Dim(2)
		keys, values = array.Concat(2, in[4], keys), array.Concat(2, in[5], values)
	}
	var bias Array
	if !in[3].IsZero() {
		bias = additive(in[3], queries).WithRank(1)
		bias = bias.Pad(-1, 0, max(keys.Dim(2)-bias.Dim(-1), 0), queries.Scalar(math.Inf(-1)))
	}
	if !in[6].IsZero() {
		bias = withMask(bias, n.Iota(keys.Dim(2)).Less(in[6].Reshape(queries.Dim(0), 1, 1, 1)), queries)
	}
	scale, softcap := attribute(n.Attributes, "scale", 1/math.Sqrt(float64(queries.Dim(3)))), n.Float("softcap", 0)
	fused, causal := softcap <= 0 && !n.Wants(3), n.Bool("is_causal", false)
	options := []ops.AttentionOption{ops.WithScale(scale)}
	if causal && fused && past == 0 {
		options = append(options, ops.WithCausalMask())
	} else if causal {
		bias = withMask(bias, diagonals(n, queries.Dim(2), keys.Dim(2)).Binary(ops.LessEqual, n.Known(past)), queries)
	}
	if fused {
		return []Array{like(attend(queries, keys, values.Cast(queries.DType()), bias, options...), in[0]), keys, values}
	}
	// The scores after each stage: the product, the cap, the mask and the softmax.
	stages := slices.Repeat([]Array{queries.Times(scale).MatMul(forEachQueryHead(keys, queries.Dim(1)).MoveAxis(2, 3))}, 4)
	if softcap > 0 {
		stages[1] = stages[0].Div(queries.Scalar(softcap)).Unary(ops.Tanh).Times(softcap)
	}
	if stages[2] = stages[1]; !bias.IsZero() {
		stages[2] = stages[1].Add(bias)
	}
	blind, zero := stages[2].Reduce(ops.Max, 3).Equal(queries.Scalar(math.Inf(-1))), queries.Scalar(0)
	stages[3] = blind.Where(zero, rowwise(blind.Where(zero, stages[2]), 3, ops.Softmax))
	y := stages[3].MatMul(forEachQueryHead(values, queries.Dim(1)).Cast(queries.DType()))
	return []Array{like(y, in[0]), keys, values, stages[array.AxisOf(n.Int("qk_matmul_output_mode", 0), len(stages))]}
}

func rotary(n *Node, in []Array) Array {
	x := headsFirst(n, in[0], "num_heads").MoveAxis(1, 2)
	size := cmp.Or(n.Int("rotary_embedding_dim", 0), x.Dim(3))
	turned, interleaved := x.Range(3, 0, size).Cut(3, 2, -1), n.Bool("interleaved", false)
	if interleaved {
		turned = turned.Merge(3, 5).Cut(3, -1, 2).MoveAxis(4, 3)
	}
	angles := func(cache Array) Array {
		if !in[3].IsZero() {
			cache = cache.Gather(0, in[3])
		}
		require(cache.Rank() == 3, "the cosines or the sines come to %v, and must be [examples, positions, pairs]", cache)
		return cache.Range(2, 0, size/2).Unsqueeze(2)
	}
	cosines, sines := angles(in[1]), angles(in[2])
	first, second := turned.At(3, 0), turned.At(3, 1)
	pairs := array.Concat(3, first.Mul(cosines).Sub(second.Mul(sines)).Unsqueeze(3), second.Mul(cosines).Add(first.Mul(sines)).Unsqueeze(3))
	if interleaved {
		pairs = pairs.MoveAxis(3, 4)
	}
	return like(array.Concat(3, pairs.Merge(3, 5), x.Range(3, size, x.Dim(3))).MoveAxis(2, 1), in[0])
}

func linearAttention(n *Node, in []Array) []Array {
	rule := n.Choice("update_rule", "gated_delta", "linear", "gated", "delta")
	require(strings.Contains(rule, "gated") != in[4].IsZero() && strings.Contains(rule, "delta") != in[5].IsZero(), "its inputs decay and beta do not fit the rule %q", rule)
	queries, keys, values := headsFirst(n, wide(in[0]), "q_num_heads"), headsFirst(n, wide(in[1]), "kv_num_heads"), headsFirst(n, wide(in[2]), "kv_num_heads")
	state, stateType := queries.Scalar(0).Expand(keys.Dim(0), keys.Dim(1), keys.Dim(3), values.Dim(3)), in[0].DType()
	if !in[3].IsZero() {
		state, stateType = wide(in[3]), in[3].DType()
	}
	scale := cmp.Or(n.Float("scale", 0), 1/math.Sqrt(float64(queries.Dim(3))))
	checkUnrolled(queries.Dim(2))
	outputs := []Array{queries.Scalar(0).Expand(queries.Dim(0), queries.Dim(1), 0, values.Dim(3))}
	for t := range queries.Dim(2) {
		key, value := keys.Range(2, t, t+1), values.Range(2, t, t+1)
		if !in[4].IsZero() {
			state = state.Mul(wide(in[4]).At(1, t).Cut(1, keys.Dim(1), -1, 1).Unary(ops.Exp))
		}
		if !in[5].IsZero() {
			value = value.Sub(key.MatMul(state)).Mul(wide(in[5]).At(1, t).Unsqueeze(2, 3))
		}
		state = state.Add(key.MoveAxis(2, 3).Mul(value))
		outputs = append(outputs, queries.Range(2, t, t+1).MatMul(forEachQueryHead(state, queries.Dim(1))))
	}
	return []Array{like(array.Concat(2, outputs...).Times(scale), in[0]).Cast(in[0].DType()), state.Cast(stateType)}
}
