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

// AddLoRA gives the layer a low-rank adapter with a scale of alpha/rank. For a weight name.weight it makes name.lora_A.weight
// and name.lora_B.weight, as PEFT does. B begins as zeros, so the layer's outputs stay as they were. To adapt an attention
// layer, call it on the projections, such as Query and Value.
//
// The adapter is trainable float32, whatever the builder. To train nothing else, make the layer with [Builder.Frozen].
func (d *Dense) AddLoRA(b *Builder, rank int, alpha float64) {
	switch {
	case b.err != nil:
		return
	case d == nil || d.Weight == nil || len(d.Weight.Type().Shape()) != 2:
		b.err = invalid.Argument("LoRA needs a dense layer with a matrix as its weight; make one with nn.NewDense")
		return
	case d.LoRA != nil:
		b.err = tensor.Errorf(tensor.AlreadyExists, "%q already has an adapter; call AddLoRA once for each layer", d.Weight.Name())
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

// Adapters are all the [LoRA] adapters of one model. Get them from [Builder.Adapters].
type Adapters struct{ layers []*Dense }

// Adapters returns the adapters of the model that is being built, including any that are added later.
func (b *Builder) Adapters() *Adapters { return b.adapters }

// Merge adds each adapter to its layer's weight and sets its B to zeros. It returns the given variables without those of the
// adapters, which is all that a model without adapters needs to load. The layers keep their adapters, and can be trained
// further. So an onnx.Program of them still needs all the variables, unless you set each layer's LoRA to nil.
//
// A weight in a half type rounds the sum. Whatever shares a weight changes too, as the embedding of a tied head does.
// Each layer takes a step of its own, so only one weight is ever in memory twice. Merging again adds nothing more, so a merge
// that failed can be repeated.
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
			d.mergeLoRA(s)
			return nil
		})
		if err != nil {
			return nil, err
		}
		merged[d.LoRA.A], merged[d.LoRA.B] = true, true
	}
	return slices.DeleteFunc(slices.Clone(variables), func(v *variable.Variable) bool { return merged[v] }), nil
}

// mergeLoRA adds the adapter to the weight, and sets B to zeros so that the layer's outputs stay as they were.
func (d *Dense) mergeLoRA(s *ops.Scope) {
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
