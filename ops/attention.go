package ops

import (
	"math"

	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/tensor"
)

// An AttentionOption configures [Attention].
type AttentionOption func(*attention)

type attention struct {
	mask           Handle
	scale, dropout float64
	causal         bool
}

// WithMask takes a mask that broadcasts to [examples, heads, queries, keys]. Bools are true where a query may see a key.
// Floats are added to the scores, and hide a key with -∞. The zero Handle is no mask.
func WithMask(mask Handle) AttentionOption { return func(a *attention) { a.mask = mask } }

// WithCausalMask hides from query i every key after key i, besides what [WithMask] hides.
func WithCausalMask() AttentionOption { return func(a *attention) { a.causal = true } }

// WithScale sets the factor of the scores. The default is 1/√size.
func WithScale(scale float64) AttentionOption { return func(a *attention) { a.scale = scale } }

// WithDropout sets each attention weight to 0 with the given probability, whatever the scope's mode, and scales the others to
// keep the mean. Which weights are dropped does not depend on the number of replicas.
func WithDropout(probability float64) AttentionOption {
	return func(a *attention) { a.dropout = probability }
}

// Attention returns softmax(scale·queries·keysᵀ)·values, as PyTorch's scaled_dot_product_attention does, but for tensors of
// shape [examples, positions, heads, size]. If the keys and values have fewer heads than the queries, consecutive query heads
// share one. A query whose keys are all masked gives zeros.
//
// On a CPU its memory is linear in the length. So is that of its backward pass, unless the gradient of a float mask is needed.
// It spends no time on keys that are masked at either end of a sequence, as by a causal mask or by padding.
func Attention(s *Scope, queries, keys, values Handle, options ...AttentionOption) Handle {
	if err := queries.Err(); err != nil {
		return s.Fail("Attention", err)
	}
	if s.Device() == nil {
		s = s.On(queries.Device())
	}
	a := attention{scale: 1 / math.Sqrt(float64(max(queries.Dim(-1), 1)))}
	option.Apply(&a, options)
	if a.mask.IsZero() {
		a.mask = Fill(s, tensor.Bool, 1)
	}
	seeds := Fill(s, tensor.Uint64, 0)
	if a.dropout > 0 && len(queries.Type().Shape()) > 0 {
		each := Cast(s, Sum(s, Slice(s, StopGradient(s, queries), -1, 0, 0), -1), tensor.Float64)
		seeds = Cast(s, Scale(s, RandomUniform(s, each), 1<<53), tensor.Uint64)
	}
	var results [3]Handle
	s.issue(results[:], "Attention", attrs{"scale": a.scale, "causal": a.causal, "dropout": a.dropout}, []Handle{queries, keys, values, a.mask, seeds})
	return results[0]
}
