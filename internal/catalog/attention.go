package catalog

import (
	"context"
	"math"
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// The operands of Attention, and the further ones of its gradient.
const (
	queriesAt = iota
	keysAt
	valuesAt
	maskAt
	seedsAt
	outerAt
	largestAt
	totalAt
	baselineAt
)

func attentionOps() []Op {
	attrs := attrKinds{"scale": ir.Float, "causal": ir.Bool, "dropout": ir.Float}
	return []Op{
		{
			Name: "Attention", Operands: outerAt, Attrs: attrs, DTypes: takes(floats),
			Doc: "The values c mixed by the softmax of scale times the products of the queries a with the keys b. Each is " +
				"[examples, positions, heads, size], and consecutive heads of a share one of b and c. The fourth operand is a mask " +
				"that broadcasts to [examples, heads, queries, keys]. It hides a score where it is false or -∞, and floats are added. " +
				"If causal, a query sees no key at a later position. The fifth holds a uint64 seed for each [example, query, head]. " +
				"A weight is dropped if the Squares generator gives its seed plus its key's position less than dropout * 2³², and " +
				"the others are divided by 1 - dropout. Two more results give each query's largest score, or the lowest finite " +
				"number, and the total of the exponentials of its scores less that, or 1. Both are NaN if either is.",
			Shape: attentionShapes,
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				a := attentionOf(attrs, in)
				return a.Forward(ctx, out[0], out[1], out[2])
			},
			Decompose: func(b builder, c Call) []Value { return attending{b, c.Attrs, c.Operands}.forward() },
			Gradient:  attentionGradient,
			Follow: func(f Flow) (int, bool) {
				const positions = -3
				return f.Operands[queriesAt].Axis, f.Operands[keysAt].Axis == positions || f.Operands[valuesAt].Axis == positions
			},
		},
		{
			Name: "AttentionGradient", Operands: baselineAt + 1, Attrs: attrs, DTypes: takes(floats),
			Doc: "The gradients of Attention's queries, keys and values. Its operands are followed by the gradient of its result, " +
				"its largest scores, its totals, and for each query a baseline that is taken off the gradients of all its weights.",
			Shape: attentionGradientShapes,
			Kernel: func(ctx context.Context, _ ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				g := kernel.AttentionGradient{
					Attention: attentionOf(attrs, in), Outer: in[outerAt], Largest: in[largestAt], Total: in[totalAt], Baseline: in[baselineAt],
				}
				return g.Run(ctx, out[0], out[1], out[2])
			},
			Decompose: func(b builder, c Call) []Value { return attending{b, c.Attrs, c.Operands}.backward() },
		},
	}
}

func attentionOf(attrs Attrs, in []*tensor.Tensor) kernel.Attention {
	return kernel.Attention{
		Queries: in[queriesAt], Keys: in[keysAt], Values: in[valuesAt], Mask: in[maskAt], Seeds: in[seedsAt],
		Scale: attrs.Float("scale"), Dropout: attrs.Float("dropout"), Causal: attrs.Bool("causal"),
	}
}

func attentionShapes(attrs Attrs, in []Type) ([]Type, error) {
	q, k, v, mask := in[queriesAt].Shape(), in[keysAt].Shape(), in[valuesAt].Shape(), in[maskAt]
	if err := sameDType(in[:maskAt]); err != nil {
		return nil, err
	}
	switch dropout := attrs.Float("dropout"); {
	case len(q) != 4 || len(k) != 4 || len(v) != 4 || min(q[2], q[3], k[2], v[3]) < 1:
		return nil, invalid.Argument("the queries are %v, the keys %v and the values %v; each must be [examples, positions, heads, size], with some heads and some size", q, k, v)
	case q[0] != k[0] || q[3] != k[3]:
		return nil, invalid.Argument("the queries are %v and the keys %v; they must have as many examples, and heads of one size", q, k)
	case !k[:3].Equal(v[:3]):
		return nil, invalid.Argument("the keys are %v and the values %v; only their last axes may differ", k, v)
	case q[2]%k[2] != 0:
		return nil, invalid.Argument("%d heads of keys do not divide %d heads of queries; choose a number that does", k[2], q[2])
	case mask.DType != tensor.Bool && mask.DType != in[0].DType:
		return nil, invalid.Argument("the mask is %v; cast it to bool, or to %v if it is to be added to the scores", mask.DType, in[0].DType)
	case checkBroadcasts(mask.Shape(), tensor.Shape{q[0], q[2], q[1], k[1]}) != nil:
		return nil, invalid.Argument("the mask is %v, which does not broadcast to the [examples, heads, queries, keys] of %v; "+
			"give it a length of 1 along the axes that it lacks", mask.Shape(), tensor.Shape{q[0], q[2], q[1], k[1]})
	case in[seedsAt].DType != tensor.Uint64 || checkBroadcasts(in[seedsAt].Shape(), q[:3]) != nil:
		return nil, invalid.Argument("the seeds are %v; they must be uint64, and broadcast to %v", in[seedsAt], q[:3])
	case !(0 <= dropout && dropout <= 1):
		return nil, invalid.Argument("the probability of dropout is %v; it must be from 0 to 1", dropout)
	}
	each := replaceAxis(in[queriesAt], 3)
	return []Type{replaceAxis(in[queriesAt], 3, v[3]), each, each}, nil
}

func attentionGradientShapes(attrs Attrs, in []Type) ([]Type, error) {
	results, err := attentionShapes(attrs, in)
	if err != nil {
		return nil, err
	}
	for i, want := range append(results, results[1]) {
		if err := checkGradient(in[outerAt+i], want); err != nil {
			return nil, err
		}
	}
	return slices.Clone(in[:maskAt]), nil
}

// attentionGradient leaves out the gradient of the largest scores. They only keep the exponentials in range, so what would
// pass through them is cancelled by what passes through the totals.
func attentionGradient(b builder, c Backward) []Value {
	outer, total := c.Gradients[0], c.Results[2]
	baseline := b.op("Sub", b.with("Sum", lastAxis, b.op("Mul", outer, c.Results[0])), b.op("Mul", c.Gradients[2], total))
	operands := append(slices.Clone(c.Operands), outer, c.Results[1], total, baseline)
	gradients := b.Emit(maskAt, "AttentionGradient", c.Attrs, operands...)
	if c.Wanted[maskAt] {
		_, ofScores := attending{b, c.Attrs, operands}.throughWeights()
		gradients = append(gradients, b.op("SumLike", ofScores, c.Operands[maskAt]))
	}
	return gradients
}

// attending writes attention in simpler ops. Its own values are [examples, heads, positions, ...], and hold all scores at once.
type attending struct {
	builder
	attrs Attrs
	in    []Value
}

func (a attending) forward() []Value {
	scores := a.scores()
	lowest := map[tensor.DType]float64{tensor.Float32: -math.MaxFloat32, tensor.Float64: -math.MaxFloat64}[scores.DType]
	largest := a.op("Maximum", a.alongRows("Max", scores), a.scalar(scores, lowest))
	exponentials := a.op("Exp", a.op("Sub", scores, largest))
	total := a.op("Maximum", a.alongRows("Sum", exponentials), a.scalar(scores, 1))
	largest = a.op("Where", a.op("Equal", total, total), largest, total)
	mixed := a.matMul(a.dropped(a.op("Div", exponentials, total)), false, a.shared(valuesAt), false)
	return []Value{a.swapped(mixed), a.with("Max", lastAxis, a.swapped(largest)), a.with("Sum", lastAxis, a.swapped(total))}
}

func (a attending) backward() []Value {
	weights, ofScores := a.throughWeights()
	unshared := func(operand int, gradient Value) Value {
		return a.with("ScatterAdd", Attrs{"axis": 2}, a.fillLike(a.in[operand], 0), a.keyHeads(), a.swapped(gradient))
	}
	return []Value{
		a.scale(a.swapped(a.matMul(ofScores, false, a.shared(keysAt), false)), a.attrs.Float("scale")),
		unshared(keysAt, a.matMul(ofScores, true, a.scaledQueries(), false)),
		unshared(valuesAt, a.matMul(a.dropped(weights), true, a.swapped(a.in[outerAt]), false)),
	}
}

// throughWeights returns the softmax of the scores, and their gradient.
func (a attending) throughWeights() (weights, ofScores Value) {
	largest := a.op("StopGradient", a.byQuery(largestAt))
	weights = a.op("Div", a.op("Exp", a.op("Sub", a.scores(), largest)), a.byQuery(totalAt))
	ofWeights := a.dropped(a.matMul(a.swapped(a.in[outerAt]), false, a.shared(valuesAt), true))
	return weights, a.op("Mul", weights, a.op("Sub", ofWeights, a.byQuery(baselineAt)))
}

// swapped exchanges the axes of positions and heads.
func (a attending) swapped(x Value) Value {
	return a.with("Transpose", Attrs{"order": []int{0, 2, 1, 3}}, x)
}

// byQuery returns an operand with a number for each query as a column beside the scores.
func (a attending) byQuery(operand int) Value {
	return a.swapped(a.with("ExpandDims", lastAxis, a.in[operand]))
}

func (a attending) scaledQueries() Value {
	return a.swapped(a.scale(a.in[queriesAt], a.attrs.Float("scale")))
}

// keyHeads returns the head of keys that each head of queries uses.
func (a attending) keyHeads() Value {
	heads := a.with("Iota", Attrs{"length": a.in[queriesAt].Dim(2)})
	return a.op("Div", heads, a.scalar(heads, float64(a.in[queriesAt].Dim(2)/a.in[keysAt].Dim(2))))
}

// shared returns the keys or the values, once for each head of queries.
func (a attending) shared(operand int) Value {
	return a.swapped(a.with("Gather", Attrs{"axis": 2}, a.in[operand], a.keyHeads()))
}

func (a attending) positions(operand int) Value {
	return a.with("Iota", Attrs{"length": a.in[operand].Dim(1)})
}

func (a attending) scores() Value {
	scores, visible := a.matMul(a.scaledQueries(), false, a.shared(keysAt), true), a.in[maskAt]
	hidden := a.scalar(scores, math.Inf(-1))
	if terms := visible; terms.DType != tensor.Bool {
		scores, visible = a.op("Add", scores, terms), a.op("NotEqual", terms, hidden)
	}
	if a.attrs.Bool("causal") {
		visible = a.op("And", visible, a.op("LessEqual", a.positions(keysAt), a.with("ExpandDims", lastAxis, a.positions(queriesAt))))
	}
	return a.op("Where", visible, scores, hidden)
}

// dropped applies the dropout. It takes the steps of the kernel's generator.
func (a attending) dropped(weights Value) Value {
	probability := a.attrs.Float("dropout")
	if probability == 0 {
		return weights
	}
	seeds := a.op("BroadcastLike", a.with("ExpandDims", lastAxis, a.in[seedsAt]), a.slice(a.in[queriesAt], 3, 0, 1))
	half := a.scalar(seeds, 1<<32)
	key := a.op("MulAdd", a.scalar(seeds, kernel.SquaresKey>>32), half, a.scalar(seeds, kernel.SquaresKey&(1<<32-1)))
	y := a.op("Mul", a.op("Add", a.swapped(seeds), a.cast(a.positions(keysAt), tensor.Uint64)), key)
	x, z := y, a.op("Add", y, key)
	for _, term := range []Value{y, z, y} {
		x = a.op("MulAdd", x, x, term)
		x = a.op("MulAdd", x, half, a.op("Div", x, half))
	}
	draws := a.op("Div", a.op("MulAdd", x, x, z), half)
	survives := a.op("LessEqual", a.scalar(draws, float64(kernel.DropoutThreshold(probability))), draws)
	return a.op("Mul", weights, a.masked(survives, a.scalar(weights, kernel.DropoutFactor(probability))))
}
