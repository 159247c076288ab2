package nn

import (
	"strings"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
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
// To train only the adapter, make the layer with a [Builder.Frozen] builder, and pass an ordinary one here.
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
	d.LoRA = &LoRA{
		A:     b.Parameter(prefix+"lora_A.weight", withinFanIn(shape[1]), rank, shape[1]),
		B:     b.Parameter(prefix+"lora_B.weight", nil, shape[0], rank),
		Scale: alpha / float64(rank),
	}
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
