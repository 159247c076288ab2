package nn

import (
	"cmp"
	"math"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
)

// Attention is multi-head attention over sequences of shape [examples, positions, features].
type Attention struct {
	In      *Dense // gives the queries, keys and values, one after another
	Out     *Dense
	Heads   int
	Causal  bool    // a position sees none after it
	Dropout float64 // of the attention weights, in training
}

// NewAttention makes name.in_proj_weight, name.in_proj_bias, name.out_proj.weight and name.out_proj.bias, as
// PyTorch's MultiheadAttention does. The heads must divide the features.
func NewAttention(b *Builder, name string, features, heads int) *Attention {
	xavier := Uniform(math.Sqrt(6 / float64(max(4*features, 1))))
	return &Attention{
		In: &Dense{
			Weight: b.Parameter(name+".in_proj_weight", xavier, 3*features, features),
			Bias:   b.bias(name+".in_proj_bias", nil, 3*features),
		},
		Out: &Dense{
			Weight: b.Parameter(name+".out_proj.weight", withinFanIn(features), features, features),
			Bias:   b.bias(name+".out_proj.bias", nil, features),
		},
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
func (a *Attention) Forward(s *ops.Scope, x ops.Handle) ops.Handle { return a.AttendWith(s, x, x) }

// Attend takes the queries from x, and the keys and values from memory, which may have another length. Either may have
// one example, which then serves all of the other's.
func (a *Attention) Attend(s *ops.Scope, x, memory ops.Handle) ops.Handle {
	return a.AttendWith(s, x, memory)
}

// AttendWith is [Attention.Attend] with masks or a cache.
func (a *Attention) AttendWith(s *ops.Scope, x, memory ops.Handle, options ...AttendOption) ops.Handle {
	if a == nil {
		return s.Fail("Attention", errNilLayer)
	}
	if err := cmp.Or(s.Err(), checkSequences(x), checkSequences(memory), a.In.check(x), a.In.check(memory)); err != nil {
		return s.Fail("Attention", err)
	}
	features := x.Dim(2)
	third := func(from ops.Handle, i int) ops.Handle {
		rows := func(all ops.Handle) ops.Handle { return ops.Slice(s, all, 0, i*features, (i+1)*features) }
		return byHead(s, a.In.forwardRows(s, from, rows), a.Heads)
	}
	m := newMixing(a.Causal, a.Dropout, nil, options)
	return a.Out.Forward(s, m.mix(s, third(x, 0), third(memory, 1), third(memory, 2)))
}

// GroupedAttention is grouped-query attention, as in Llama. It has separate projections for the queries, keys and values, and
// may have fewer heads for the keys and values than for the queries.
type GroupedAttention struct {
	Query, Key, Value, Out *Dense
	Heads, KeyHeads        int
	Rotary                 *Rotary // or nil
	Causal                 bool    // a position sees none after it
	Dropout                float64 // of the attention weights, in training
}

// NewGroupedAttention makes the dense layers name.q_proj, name.k_proj, name.v_proj and name.o_proj, as transformers does.
// There are heads query heads and keyHeads key and value heads, each of headSize elements, and keyHeads must divide heads.
func NewGroupedAttention(b *Builder, name string, features, heads, keyHeads, headSize int) *GroupedAttention {
	if min(heads, keyHeads, headSize) < 1 || heads%keyHeads != 0 {
		b.err = cmp.Or(b.err, invalid.Argument("attention %q has %d heads and %d key heads of size %d; all must be 1 or more, and the key heads must divide the heads",
			name, heads, keyHeads, headSize))
	}
	return &GroupedAttention{
		Query: NewDense(b, name+".q_proj", features, heads*headSize),
		Key:   NewDense(b, name+".k_proj", features, keyHeads*headSize),
		Value: NewDense(b, name+".v_proj", features, keyHeads*headSize),
		Out:   NewDense(b, name+".o_proj", heads*headSize, features),
		Heads: heads, KeyHeads: keyHeads,
	}
}

// Forward implements [Layer]: x attends to itself.
func (a *GroupedAttention) Forward(s *ops.Scope, x ops.Handle) ops.Handle {
	return a.AttendWith(s, x, x)
}

// AttendWith takes the queries from x, and the keys and values from memory. Both are [examples, positions, features].
func (a *GroupedAttention) AttendWith(s *ops.Scope, x, memory ops.Handle, options ...AttendOption) ops.Handle {
	if a == nil {
		return s.Fail("Attention", errNilLayer)
	}
	if err := cmp.Or(s.Err(), checkSequences(x), checkSequences(memory), a.Query.check(x), a.Key.check(memory)); err != nil {
		return s.Fail("Attention", err)
	}
	queries := byHead(s, a.Query.Forward(s, x), a.Heads)
	keys := byHead(s, a.Key.Forward(s, memory), a.KeyHeads)
	values := byHead(s, a.Value.Forward(s, memory), a.KeyHeads)
	return a.Out.Forward(s, newMixing(a.Causal, a.Dropout, a.Rotary, options).mix(s, queries, keys, values))
}

func checkSequences(x ops.Handle) error {
	shape, err := x.Shape()
	if err == nil && (len(shape) != 3 || shape[1] < 1 || shape[2] < 1) {
		return invalid.Argument("the input is %v; it must be [examples, positions, features], with sequences of one length", x.Type())
	}
	return err
}

// byHead divides the features among the heads.
func byHead(s *ops.Scope, x ops.Handle, heads int) ops.Handle {
	if x.Err() != nil {
		return x
	}
	if heads < 1 || x.Dim(2)%heads != 0 {
		return s.Fail("Attention", invalid.Argument("%d heads do not divide %d features; choose a number that does", heads, x.Dim(2)))
	}
	return ops.Reshape(s, x, -1, x.Dim(1), heads, x.Dim(2)/heads)
}
