package nn

import (
	"context"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// LoRA is a low-rank adapter of a [Dense] layer, whose weight then acts as Weight + Scale·B·A.
type LoRA struct {
	A       *variable.Variable // [rank, inputs]
	B       *variable.Variable // [outputs, rank]
	Scale   float64
	Dropout float64 // of the adapter's input, in training
}

// AddLoRA gives the layer an adapter with a scale of alpha/rank. For a weight name.weight it makes name.lora_A.weight and
// name.lora_B.weight, as PEFT does. B begins as zeros, so the layer's outputs stay as they were.
//
// The adapter is trainable and of float32, whatever the builder. To train nothing else, make the layer with a
// [Builder.Frozen] one.
func (d *Dense) AddLoRA(b *Builder, rank int, alpha float64) {
	switch {
	case b.err != nil:
		return
	case d == nil || d.Weight == nil || len(d.Weight.Type().Shape()) != 2:
		b.err = invalid.Argument("LoRA needs a dense layer with a matrix as its weight; make one with nn.NewDense")
		return
	case rank < 1:
		b.err = invalid.Argument("the rank of the adapter of %q is %d; it must be 1 or more", d.Weight.Name(), rank)
		return
	}
	prefix, shape := strings.TrimSuffix(d.Weight.Name(), "weight"), d.Weight.Type().Shape()
	b = &Builder{building: b.building, dtype: tensor.Float32, mayBeNew: true}
	b.adapters.layers = append(b.adapters.layers, d)
	d.LoRA = &LoRA{
		A:     b.Parameter(prefix+"lora_A.weight", withinFanIn(shape[1]), rank, shape[1]),
		B:     b.Parameter(prefix+"lora_B.weight", nil, shape[0], rank),
		Scale: alpha / float64(rank),
	}
}

type loraSettings struct {
	rank  int
	alpha float64
}

// WithLoRA returns a builder of the same model that calls [Dense.AddLoRA] on each of its dense layers, also those within
// attention. With b.Frozen(dtype).WithLoRA(rank, alpha), only the adapters train.
func (b *Builder) WithLoRA(rank int, alpha float64) *Builder {
	derived := *b
	derived.lora = &loraSettings{rank, alpha}
	return &derived
}

// adapted gives a new layer the adapter that the builder calls for, if any.
func (b *Builder) adapted(d *Dense) *Dense {
	if b.lora != nil {
		d.AddLoRA(b, b.lora.rank, b.lora.alpha)
	}
	return d
}

// Adapters are all the adapters of one model.
type Adapters struct{ layers []*Dense }

// Adapters returns those of the builder's model, which include any that it gets later.
func (b *Builder) Adapters() *Adapters { return b.adapters }

// Merge calls [Dense.MergeLoRA] on every adapted layer, and returns the variables that are no part of an adapter: all that the
// model then needs. Each layer takes a step of its own, so only one weight is ever there twice. Merging again adds nothing more,
// so a merge that failed can be repeated.
func (a *Adapters) Merge(ctx context.Context, variables []*variable.Variable) ([]*variable.Variable, error) {
	if a == nil {
		return nil, invalid.Argument("the adapters are nil; get them from Builder.Adapters")
	}
	merged := map[*variable.Variable]bool{}
	for _, d := range a.layers {
		if d.LoRA == nil { // its user has taken it off
			continue
		}
		err := ops.Run(ctx, d.Weight.Device(), func(s *ops.Scope) error {
			d.MergeLoRA(s)
			return nil
		})
		if err != nil {
			return nil, err
		}
		merged[d.LoRA.A], merged[d.LoRA.B] = true, true
	}
	return slices.DeleteFunc(slices.Clone(variables), func(v *variable.Variable) bool { return merged[v] }), nil
}

// MergeLoRA adds the adapter to the weight and sets B to zeros, so that the weight can be saved and used without it. A weight
// in a half type rounds the sum. It does nothing to a layer that has no adapter.
//
// Whatever shares the weight changes too, as the embedding of a tied head does.
func (d *Dense) MergeLoRA(s *ops.Scope) {
	if d == nil || d.LoRA == nil {
		return
	}
	b := d.LoRA.B.Read(s)
	change := ops.MatMul(s, ops.Scale(s, b, d.LoRA.Scale), d.LoRA.A.Read(s))
	weight := d.Weight.Read(s)
	d.Weight.Assign(s, ops.Cast(s, ops.Add(s, ops.Cast(s, weight, change.DType()), change), weight.DType()))
	d.LoRA.B.Assign(s, ops.FillLike(s, b, 0))
}

// reduce returns what B multiplies.
func (l *LoRA) reduce(s *ops.Scope, x ops.Handle) ops.Handle {
	if l.Dropout != 0 {
		x = Dropout(l.Dropout).Forward(s, x)
	}
	return ops.Scale(s, project(s, x, l.A.Read(s)), l.Scale)
}
