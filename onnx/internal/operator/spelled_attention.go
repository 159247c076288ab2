package operator

import (
	"math"

	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// An AttentionStage is one of the nodes of spelled-out attention, before the last product.
type AttentionStage struct {
	Op string
	Attributes
	Opset  int
	Inputs []StageInput
}

// A StageInput is an earlier stage, or else an input of the operator. The other is -1.
type StageInput struct{ Stage, Input int }

// SpelledAttention returns the operator for stages in their order, of which the given one multiplies the queries with the keys.
// Its first input is the values. It declines as those in spelled.go do.
func SpelledAttention(stages []AttentionStage, product int) *Operator {
	return &Operator{Name: "Attention", Compute: func(n *Node, in []Array) []Array {
		a := &attending{in: in, scale: 1}
		a.queries = a.factor(stages, stages[product].Inputs[0])
		a.keys = a.factor(stages, stages[product].Inputs[1])
		if !a.fit() {
			return nil
		}
		for _, stage := range stages[product+1:] {
			if !a.take(n, stage) {
				return nil
			}
		}
		return []Array{a.result()}
	}}
}

// attending is what the stages so far come to: scores of scale·queries·keys + bias.
type attending struct {
	in             []Array
	queries, keys  Array // the keys are transposed
	bias           Array
	scale, dropout float64
	weighed        bool  // the softmax has been taken
	visible        Array // where no score has been replaced; zero if none has
	filledFinitely bool
}

// input returns the zero Array for an earlier stage.
func (a *attending) input(from StageInput) Array {
	if from.Stage >= 0 {
		return Array{}
	}
	return a.in[from.Input]
}

// factor returns the queries or the keys, and takes into the scale a number that they are multiplied or divided by.
func (a *attending) factor(stages []AttentionStage, from StageInput) Array {
	if from.Stage < 0 {
		return a.input(from)
	}
	stage := stages[from.Stage]
	x, by := a.input(stage.Inputs[0]), a.input(stage.Inputs[1])
	if x.IsZero() || by.IsZero() {
		return Array{}
	}
	if stage.Op == "Mul" && x.Len() == 1 {
		x, by = by, x
	}
	number, known := by.Number()
	switch {
	case known && by.Rank() <= x.Rank() && stage.Op == "Mul":
		a.scale *= number
	case known && by.Rank() <= x.Rank():
		a.scale /= number
	case stage.Op == "Mul":
		return x.Mul(by)
	default:
		return x.Div(by)
	}
	return x
}

func (a *attending) fit() bool {
	q, k, v := a.queries, a.keys, a.in[0]
	rank := q.Rank()
	if rank != 3 && rank != 4 || k.Rank() != rank || v.Rank() != rank || min(q.Len(), k.Len(), v.Len()) == 0 {
		return false
	}
	leading := k.Shape()[:rank-2]
	shares := q.Shape()[:rank-2].Equal(leading) || rank == 4 && leading.Equal(tensor.Shape{q.Dim(0), 1})
	return shares && v.Shape()[:rank-2].Equal(leading) && q.Dim(-1) == k.Dim(-2) && k.Dim(-1) == v.Dim(-2) &&
		q.DType().IsFloat() && k.DType() == q.DType() && v.DType() == q.DType()
}

// spans reports whether x broadcasts to the shape of the scores.
func (a *attending) spans(x Array) bool {
	scores := a.queries.Shape()
	scores[len(scores)-1] = a.keys.Dim(-1)
	return !x.IsZero() && array.Broadcast(scores, x.Shape()).Equal(scores)
}

// take reports whether the kernel can do a stage.
func (a *attending) take(n *Node, stage AttentionStage) bool {
	in := make([]Array, 3)
	for i, from := range stage.Inputs {
		in[i] = a.input(from)
	}
	switch stage.Op {
	case "Softmax":
		axis := -1
		if stage.Opset < 13 {
			axis = 1
		}
		a.weighed = true
		return a.queries.Axis(stage.Int("axis", axis)) == a.queries.Rank()-1
	case "Cast":
		return stage.DType("to", 0) == a.queries.DType()
	case "Dropout":
		node := &Node{Env: n.Env, Attributes: stage.Attributes, Opset: stage.Opset}
		for _, from := range stage.Inputs {
			node.Given = append(node.Given, from.Stage < 0 && n.Given[from.Input])
		}
		ratio := DropoutRatio(node, in[1], in[2])
		a.dropout = 1 - float64((1-a.dropout)*(1-ratio))
		return true
	case "Where":
		return a.weighed || a.fill(in[0], in[1], in[2]) // the kernel gives zeros, and no NaN, to a query that sees no key
	case "IsNaN":
		return true
	}
	other := in[1]
	if other.IsZero() {
		other = in[0]
	}
	if !a.spans(other) || other.DType() != a.queries.DType() {
		return false
	}
	switch stage.Op {
	case "Add":
		a.bias = withMask(a.bias, other, a.queries)
	case "Sub":
		a.bias = withMask(a.bias, other.Unary(ops.Neg), a.queries)
	case "Mul":
		return a.multiply(other)
	default:
		return a.multiply(reciprocal(other))
	}
	return true
}

func (a *attending) multiply(by Array) bool {
	if number, known := by.Number(); known && a.visible.IsZero() {
		a.scale *= number
	} else if !a.visible.IsZero() || by.WithRank(1).Dim(-1) != 1 {
		return false
	} else {
		a.queries = a.queries.Mul(by)
	}
	if !a.bias.IsZero() {
		a.bias = a.bias.Mul(by)
	}
	return true
}

// fill takes a Where that hides scores with a number so low that adding it does the same.
func (a *attending) fill(visible, yes, no Array) bool {
	low := no
	if no.IsZero() {
		low = yes
	}
	number, known := low.Number()
	if !known || number > -1e9 || !a.spans(visible) || !a.spans(low) || low.DType() != a.queries.DType() {
		return false
	}
	if no.IsZero() {
		visible = visible.Unary(ops.Not)
	}
	if a.bias.IsZero() {
		a.bias = low.Scalar(0)
	}
	a.bias = visible.Where(a.bias, low)
	if !a.visible.IsZero() {
		visible = visible.Binary(ops.And, a.visible)
	}
	a.visible, a.filledFinitely = visible, a.filledFinitely || !math.IsInf(number, -1)
	return true
}

func (a *attending) result() Array {
	// A query that sees no key weighs all alike, and passes no gradient on. So does one that is 0.
	if a.filledFinitely {
		a.queries = extreme(ops.Max)(a.visible.WithRank(1), -1).Where(a.queries, a.queries.Scalar(0))
	}
	rank := a.queries.Rank()
	in := []Array{a.queries, a.keys.MoveAxis(-1, -2), a.in[0], a.bias}
	for i, x := range in {
		if rank == 3 && !x.IsZero() {
			in[i] = x.WithRank(3).Unsqueeze(1)
		}
	}
	if a.dropout > 0 {
		in[0] = in[0].OnDevice()
	}
	y := attend(in[0], in[1], in[2], in[3], ops.WithScale(a.scale), ops.WithDropout(a.dropout))
	if rank == 3 {
		return y.Squeeze(1)
	}
	return y
}
