package nn

import (
	"cmp"
	"math"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/variable"
)

// Embedding looks up a vector for each integer of its input. An index out of range is an error.
type Embedding struct {
	Weight *variable.Variable // [count, features]
}

// NewEmbedding makes the parameter name.weight, and like PyTorch draws it from the standard normal distribution.
func NewEmbedding(b *Builder, name string, count, features int) *Embedding {
	return &Embedding{b.Parameter(name+".weight", Normal(1), count, features)}
}

// Forward implements [Layer].
func (e *Embedding) Forward(s *ops.Scope, indices ops.Handle) ops.Handle {
	return lookUp(s, e.Weight, indices)
}

// Attention is multi-head attention over sequences of shape [examples, positions, features].
type Attention struct {
	In     *Dense // gives the queries, keys and values, one after another
	Out    *Dense
	Heads  int
	Causal bool // a position sees none after it
}

// NewAttention makes name.in_proj_weight, name.in_proj_bias, name.out_proj.weight and name.out_proj.bias, as
// PyTorch's MultiheadAttention does. The heads must divide the features.
func NewAttention(b *Builder, name string, features, heads int) *Attention {
	xavier := Uniform(math.Sqrt(6 / float64(max(4*features, 1))))
	return &Attention{
		In:    &Dense{b.Parameter(name+".in_proj_weight", xavier, 3*features, features), b.bias(name+".in_proj_bias", nil, 3*features)},
		Out:   &Dense{b.Parameter(name+".out_proj.weight", withinFanIn(features), features, features), b.bias(name+".out_proj.bias", nil, features)},
		Heads: heads,
	}
}

// NewCausalAttention is [NewAttention] with Causal set.
func NewCausalAttention(b *Builder, name string, features, heads int) *Attention {
	a := NewAttention(b, name, features, heads)
	a.Causal = true
	return a
}

// Forward implements [Layer]: x attends to itself.
func (a *Attention) Forward(s *ops.Scope, x ops.Handle) ops.Handle { return a.Attend(s, x, x) }

// Attend takes the queries from x, and the keys and values from memory, which may have another length.
func (a *Attention) Attend(s *ops.Scope, x, memory ops.Handle) ops.Handle {
	if err := cmp.Or(s.Err(), a.check(x), a.check(memory)); err != nil {
		return s.Fail("Attention", err)
	}
	features := x.Dim(2)
	byHead := func(from ops.Handle, third int) ops.Handle {
		part := func(v *variable.Variable) ops.Handle {
			return ops.Slice(s, v.Read(s), 0, third*features, (third+1)*features)
		}
		projected := ops.MatMul(s, from, part(a.In.Weight), ops.TransposeB)
		if a.In.Bias != nil {
			projected = ops.Add(s, projected, part(a.In.Bias))
		}
		return ops.Transpose(s, ops.Reshape(s, projected, -1, from.Dim(1), a.Heads, features/a.Heads), 0, 2, 1, 3)
	}
	queries := ops.Scale(s, byHead(x, 0), 1/math.Sqrt(float64(features/a.Heads)))
	scores := ops.MatMul(s, queries, byHead(memory, 1), ops.TransposeB)
	if a.Causal {
		later := ops.Less(s, ops.ExpandDims(s, ops.Iota(s, x.Dim(1)), 1), ops.Iota(s, memory.Dim(1)))
		scores = ops.Where(s, later, ops.Scalar(s, scores, math.Inf(-1)), scores) // adding -∞ would not hide a score that overflowed
	}
	mixed := ops.Transpose(s, ops.MatMul(s, ops.Softmax(s, scores), byHead(memory, 2)), 0, 2, 1, 3)
	return a.Out.Forward(s, ops.Reshape(s, mixed, -1, x.Dim(1), features))
}

func (a *Attention) check(x ops.Handle) error {
	switch shape, err := x.Shape(); {
	case err != nil:
		return err
	case a.In == nil || a.Out == nil:
		return invalid.Argument("the layer has no projections; make it with nn.NewAttention")
	case len(shape) != 3 || shape[1] < 1 || shape[2] < 1:
		return invalid.Argument("the input is %v; it must be [examples, positions, features], with sequences of one length", x.Type())
	case a.Heads < 1 || shape[2]%a.Heads != 0:
		return invalid.Argument("%d heads do not divide %d features; choose a number that does", a.Heads, shape[2])
	}
	return nil
}
