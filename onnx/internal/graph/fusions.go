package graph

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/onnx/internal/operator"
	"github.com/lockstep/lockstep/ops"
)

// fusions are the layers that exporters spell out.
var fusions = slices.Concat(activationFusions(), []fusion{rowNormFusion(), groupNormFusion(), attentionFusion()})

func activationFusions() []fusion {
	x := value("x")
	cube := either(op("Pow", x, number(3)), op("Mul", x, op("Mul", x, x)))
	erf := op("Erf", either(op("Div", x, number(math.Sqrt2)), op("Mul", x, number(1/math.Sqrt2))))
	tanh := op("Tanh", op("Mul", number(math.Sqrt(2/math.Pi)), op("Add", x, op("Mul", number(0.044715), cube))))
	activation := func(name string, f func(*ops.Scope, ops.Handle) ops.Handle, p pattern) fusion {
		return fusion{p, func(m *match) (*operator.Operator, []*edge) {
			return operator.FusedActivation(name, f), []*edge{m.edges["x"]}
		}}
	}
	return []fusion{
		activation("Gelu", ops.GELU, product(x, op("Add", erf, number(1)), number(0.5))),
		activation("Gelu", ops.GELUTanh, product(x, op("Add", tanh, number(1)), number(0.5))),
		activation("Swish", ops.SiLU, op("Mul", x, op("Sigmoid", x))),
	}
}

// rowNormFusion finds layer norms and RMS norms.
func rowNormFusion() fusion {
	x := value("x")
	centred := named("centred", either(op("Sub", x, named("mean", op("ReduceMean", x))), x))
	square := either(op("Pow", centred, number(2)), op("Mul", centred, centred))
	epsilon := named("epsilon", numberThat(func(e float64) bool { return e > 0 }))
	root := op("Sqrt", op("Add", named("variance", op("ReduceMean", square)), epsilon))
	normal := either(op("Div", centred, root), op("Mul", centred, either(op("Reciprocal", root), op("Div", number(1), root))))
	scaled := op("Mul", either(normal, named("cast", op("Cast", normal))), value("scale"))
	return fusion{either(op("Add", scaled, value("bias")), scaled, normal), func(m *match) (*operator.Operator, []*edge) {
		e := m.edges
		spelled := operator.SpelledRowNorm{Variance: e["variance"].maker.attributes}
		spelled.Epsilon, _ = numberOf(e["epsilon"], 0)
		inputs := []*edge{e["x"], e["scale"], e["bias"], e["variance"].maker.input(1), nil}
		if mean := e["mean"]; mean != nil {
			spelled.Mean, inputs[4] = mean.maker.attributes, mean.maker.input(1)
		}
		if cast := e["cast"]; cast != nil {
			spelled.Cast = cast.maker.attributes
		}
		return spelled.Operator(), inputs
	}}
}

// groupNormFusion finds PyTorch's, which is an instance norm between two reshapes.
func groupNormFusion() fusion {
	norm := named("norm", op("InstanceNormalization", op("Reshape", value("x"), value("grouped")), value("scale"), value("bias")))
	return fusion{op("Reshape", norm, value("shape")), func(m *match) (*operator.Operator, []*edge) {
		e := m.edges
		return operator.SpelledGroupNorm(e["norm"].maker.attributes), []*edge{e["x"], e["grouped"], e["scale"], e["bias"], e["shape"]}
	}}
}

// maxStages bounds what may come between two steps of attention.
const maxStages = 5

// through fits the inner pattern after some stages, each of which makes a pattern for itself of that before it.
func through(inner pattern, stages func(before pattern) pattern) pattern {
	p := inner
	for range maxStages {
		p = either(inner, stages(p))
	}
	return p
}

func attentionFusion() fusion {
	anything := func(_ *match, e *edge, rest func() bool) bool { return e != nil && rest() }
	factor := func(name string) pattern {
		return named(name, either(op("Mul", anything, anything), op("Div", anything, anything), anything))
	}
	scores := through(named("scores", op("MatMul", factor("queries"), factor("keys"))), func(before pattern) pattern {
		return either(op("Add", before, anything), op("Mul", before, anything), op("Div", before, anything), op("Sub", before, anything),
			op("Cast", before), op("Where", anything, before, anything), op("Where", anything, anything, before))
	})
	softmax := named("softmax", op("Softmax", scores))
	weights := through(either(op("Where", op("IsNaN", softmax), number(0), softmax), softmax), func(before pattern) pattern {
		return either(op("Cast", before), op("Dropout", before))
	})
	return fusion{op("MatMul", weights, value("values")), func(m *match) (*operator.Operator, []*edge) {
		var stages []operator.AttentionStage
		inputs := []*edge{m.edges["values"]}
		for _, n := range m.nodes[:len(m.nodes)-1] {
			stage := operator.AttentionStage{Op: n.op, Attributes: n.attributes, Opset: n.opset}
			for _, e := range n.inputs {
				switch from := slices.Index(m.nodes, e.makerOrNil()); {
				case from >= 0:
					stage.Inputs = append(stage.Inputs, operator.StageInput{Stage: from, Input: -1})
				default:
					stage.Inputs = append(stage.Inputs, operator.StageInput{Stage: -1, Input: len(inputs)})
					inputs = append(inputs, e)
				}
			}
			stages = append(stages, stage)
		}
		return operator.SpelledAttention(stages, slices.Index(m.nodes, m.edges["scores"].maker)), inputs
	}}
}

func (e *edge) makerOrNil() *node {
	if e == nil {
		return nil
	}
	return e.maker
}
