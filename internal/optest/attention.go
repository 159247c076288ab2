package optest

import (
	"math"
	"math/rand/v2"
	"slices"

	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func attentionOps() []*Op {
	return []*Op{
		{
			Name: "Attention", types: floats, reference: attention, ExtremesFloor: 1e-6,
			cases: func(l *caseList) {
				for _, c := range attentionCases() {
					l.add(c.Attrs, Summed, c.Operands...)
				}
			},
			extremes: func(l *extremeList) {
				keys := l.terms / 8
				few, always := Operand{Shape: tensor.Shape{1, 1, 1, 1}, Values: constantly(1)}, Operand{DType: tensor.Bool, Values: constantly(1)}
				l.add(attending(false, 0), few, positives(1, keys, 1, 1), within(0, 1, 1, keys, 1, 2), always, seedsOf())
				l.add(attending(false, 0), few, few, signed(1, 1, 1, l.few), always, seedsOf())
			},
			Gradients: []Gradient{
				{Label: "causal", Of: func(s scope, x, w handle) handle {
					return ops.Attention(s, ops.Concat(s, 2, asHead(s, x), asHead(s, ops.Mul(s, x, w))), asHead(s, ops.Add(s, x, w)), asHead(s, x), ops.WithCausalMask())
				}},
				{Label: "masked", Of: func(s scope, x, w handle) handle {
					mask := ops.Add(s, ops.Slice(s, w, 1, 0, 2), ops.Cast(s, ops.Const(s, [][]float64{{0, 0}, {math.Inf(-1), math.Inf(-1)}}), w.DType()))
					return ops.Attention(s, asHead(s, x), asHead(s, x), asHead(s, ops.Mul(s, x, w)), ops.WithMask(mask))
				}},
				{Label: "dropout", Of: func(s scope, x, w handle) handle {
					seeds := ops.Cast(s, ops.Const(s, [][]int{{5}, {900}}), tensor.Uint64)
					return ops.ApplyN(s, 3, "Attention", attending(false, 0.4), asHead(s, x), asHead(s, ops.Mul(s, x, w)), asHead(s, x), ops.Const(s, true), seeds)[0]
				}},
			},
		},
		{
			Name: "AttentionGradient", types: floats, reference: attentionGradient, ExtremesFloor: 1e-6,
			cases: func(l *caseList) {
				for _, c := range attentionCases() {
					each := c.Operands[0].Shape[:3]
					outer, high := of(slices.Concat(each, c.Operands[2].Shape[3:])...), within(4, 5, each...)
					l.add(c.Attrs, Summed, append(c.Operands, outer, high, high, of(each...))...)
				}
			},
			extremes: func(l *extremeList) {
				queries := l.terms / 8
				small := func(shape ...int) Operand { return Operand{Shape: shape, Values: constantly(0.5)} }
				always := Operand{DType: tensor.Bool, Values: constantly(1)}
				l.add(attending(false, 0), small(1, queries, 1, 1), small(1, 1, 1, 1), small(1, 1, 1, 1), always, seedsOf(),
					positives(1, queries, 1, 1), small(1, queries, 1), Operand{Shape: tensor.Shape{1, queries, 1}, Values: constantly(64)}, small(1, queries, 1))
			},
		},
	}
}

func asHead(s scope, x handle) handle { return ops.ExpandDims(s, x, 2) }

func attending(causal bool, dropout float64) attrs {
	return attrs{"scale": 0.3, "causal": causal, "dropout": dropout}
}

func seedsOf(shape ...int) Operand { return indicesOf(tensor.Uint64, 1<<52, shape...) }

func constantly(value float64) func(*rand.Rand, tensor.DType) uint64 {
	return func(_ *rand.Rand, dtype tensor.DType) uint64 { return FromFloat(dtype, value) }
}

func attentionCases() []Case {
	always := Operand{DType: tensor.Bool, Values: constantly(1)}
	terms := func(shape ...int) Operand {
		return Operand{Shape: shape, Values: func(random *rand.Rand, dtype tensor.DType) uint64 {
			return pick(random.IntN(2) == 0, FromFloat(dtype, math.Inf(-1)), ordinary(random, dtype))
		}}
	}
	return []Case{
		{Attrs: attending(false, 0), Operands: []Operand{of(0, 2, 1, 3), of(0, 2, 1, 3), of(0, 2, 1, 3), always, seedsOf()}},
		{Attrs: attending(true, 0), Operands: []Operand{of(1, 2, 1, 3), of(1, 0, 1, 3), of(1, 0, 1, 3), always, seedsOf()}},
		{Attrs: attending(true, 0), Operands: []Operand{of(1, 23, 3, 2), of(1, 19, 1, 2), of(1, 19, 1, 1), always, seedsOf()}},
		{Attrs: attending(false, 0), Operands: []Operand{of(2, 1, 4, 3), of(2, 101, 2, 3), of(2, 101, 2, 2), conditionOf(2, 1, 1, 101), seedsOf()}},
		{Attrs: attending(true, 0), Operands: []Operand{of(2, 5, 2, 3), of(2, 3, 2, 3), of(2, 3, 2, 5), conditionOf(2, 5, 3), seedsOf()}},
		{Attrs: attending(false, 0.3), Operands: []Operand{of(2, 3, 2, 3), of(2, 4, 1, 3), of(2, 4, 1, 3), terms(2, 2, 3, 4), seedsOf(2, 3, 2)}},
		{Attrs: attending(false, 1), Operands: []Operand{of(1, 3, 1, 2), of(1, 4, 1, 2), of(1, 4, 1, 2), terms(4), seedsOf()}},
	}
}

// A query is one of an attention, with what it has for each key.
type query struct {
	index            []int // example, position and head
	keyHead          int
	scores, survival []float64
}

// eachQuery visits the queries of an attention in order.
func eachQuery(c call, visit func(query)) {
	q, k, mask := c.in[0], c.in[1], c.in[3]
	Build(q.DType, q.Shape[:3], func(index []int) uint64 {
		example, position, head := index[0], index[1], index[2]
		one := query{index: index, keyHead: head / (q.Shape[2] / k.Shape[2])}
		for key := range k.Shape[1] {
			score, term := 0.0, mask.floatAt(example, head, position, key)
			for i := range q.Shape[3] {
				score += c.Float("scale") * q.floatAt(example, position, head, i) * k.floatAt(example, key, one.keyHead, i)
			}
			if mask.DType == tensor.Bool {
				term = math.Log(term)
			}
			if score += term; math.IsInf(term, -1) || c.Bool("causal") && key > position {
				score = math.Inf(-1)
			}
			survival := 0.0
			if float64(squares(c.in[4].at(index...)+uint64(key))) >= math.Floor(c.Float("dropout")*(1<<32)) {
				survival = 1 / (1 - c.Float("dropout"))
			}
			one.scores, one.survival = append(one.scores, score), append(one.survival, survival)
		}
		visit(one)
		return 0
	})
}

// squares is Widynski's generator of 32 bits.
func squares(counter uint64) uint32 {
	const key = 0x9e37b4c1d85a26f3
	x := counter * key
	for round := range uint64(4) {
		x = x*x + (counter+round%2)*key
		x = x>>32 | x<<32
	}
	return uint32(x)
}

func attention(c call) []Array {
	q, v := c.in[0], c.in[2]
	out, largest, totals := newSums(with(q.Shape, 3, v.Shape[3])), newSums(q.Shape[:3]), newSums(q.Shape[:3])
	eachQuery(c, func(one query) {
		top, total := math.Nextafter(math.Inf(-1), 0), 0.0
		if q.DType == tensor.Float32 {
			top = -math.MaxFloat32
		}
		top = slices.Max(append(slices.Clone(one.scores), top))
		for _, score := range one.scores {
			total += math.Exp(score - top)
		}
		total = max(total, 1)
		largest.add(top+0*total, one.index...)
		totals.add(total, one.index...)
		for key, score := range one.scores {
			for i := range v.Shape[3] {
				out.add(math.Exp(score-top)/total*one.survival[key]*v.floatAt(one.index[0], key, one.keyHead, i), append(one.index[:3:3], i)...)
			}
		}
	})
	return []Array{out.as(q.DType), largest.as(q.DType), totals.as(q.DType)}
}

func attentionGradient(c call) []Array {
	q, k, v, outer := c.in[0], c.in[1], c.in[2], c.in[5]
	ofQ, ofK, ofV := newSums(q.Shape), newSums(k.Shape), newSums(v.Shape)
	eachQuery(c, func(one query) {
		example, position, head := one.index[0], one.index[1], one.index[2]
		for key, score := range one.scores {
			weight, ofWeight := math.Exp(score-c.in[6].floatAt(one.index...))/c.in[7].floatAt(one.index...), 0.0
			for i := range v.Shape[3] {
				g := outer.floatAt(example, position, head, i) * one.survival[key]
				ofV.add(weight*g, example, key, one.keyHead, i)
				ofWeight += g * v.floatAt(example, key, one.keyHead, i)
			}
			ofScore := weight * (ofWeight - c.in[8].floatAt(one.index...)) * c.Float("scale")
			for i := range q.Shape[3] {
				ofQ.add(ofScore*k.floatAt(example, key, one.keyHead, i), example, position, head, i)
				ofK.add(ofScore*q.floatAt(example, position, head, i), example, key, one.keyHead, i)
			}
		}
	})
	return []Array{ofQ.as(q.DType), ofK.as(q.DType), ofV.as(q.DType)}
}

// runningSums are a float64 array that a reference adds terms to.
type runningSums struct{ Array }

func newSums(shape tensor.Shape) runningSums {
	return runningSums{Array{tensor.Float64, shape, make([]uint64, shape.Len())}}
}

func (s runningSums) add(term float64, index ...int) {
	s.Elements[s.offset(index)] = math.Float64bits(s.floatAt(index...) + term)
}

func (s runningSums) as(dtype tensor.DType) Array { return cast(s.Array, dtype) }
