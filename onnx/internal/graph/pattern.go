package graph

import (
	"math"
	"slices"

	"github.com/lockstep/lockstep/onnx/internal/file"
	"github.com/lockstep/lockstep/tensor"
)

// A match is a pattern's progress through a graph.
type match struct {
	edges map[string]*edge
	nodes []*node
	// numbers are the constants that it has recognized, which are thus no parameters.
	numbers []*edge
}

// A pattern reports whether an edge fits, in some way for which rest then holds too. If not, it leaves the match as it was.
type pattern func(m *match, e *edge, rest func() bool) bool

// named binds the edge that fits a pattern. Where the name comes again, it must be the same edge.
func named(name string, p pattern) pattern {
	return func(m *match, e *edge, rest func() bool) bool {
		if bound := m.edges[name]; bound != nil {
			return bound == e && rest()
		}
		m.edges[name] = e
		if e != nil && p(m, e, rest) {
			return true
		}
		delete(m.edges, name)
		return false
	}
}

// value fits any edge.
func value(name string) pattern {
	return named(name, func(_ *match, _ *edge, rest func() bool) bool { return rest() })
}

// either fits what any of the patterns does.
func either(patterns ...pattern) pattern {
	return func(m *match, e *edge, rest func() bool) bool {
		return slices.ContainsFunc(patterns, func(p pattern) bool { return p(m, e, rest) })
	}
}

// op fits the first output of a node whose first inputs fit. Those of Add and Mul may come in either order.
func op(name string, inputs ...pattern) pattern {
	if name == "Add" || name == "Mul" {
		return either(ordered(name, inputs...), ordered(name, inputs[1], inputs[0]))
	}
	return ordered(name, inputs...)
}

func ordered(name string, inputs ...pattern) pattern {
	return func(m *match, e *edge, rest func() bool) bool {
		if e == nil || !e.maker.is(name) || e.maker.outputs[0] != e || e.maker.attributes.Has("broadcast") {
			return false
		}
		var from func(i int) bool
		from = func(i int) bool {
			if i == len(inputs) {
				return rest()
			}
			return inputs[i](m, e.maker.input(i), func() bool { return from(i + 1) })
		}
		return noting(&m.nodes, e.maker, func() bool { return from(0) })
	}
}

// noting leaves an item in a list if rest holds.
func noting[T any](list *[]T, item T, rest func() bool) bool {
	*list = append(*list, item)
	if rest() {
		return true
	}
	*list = (*list)[:len(*list)-1]
	return false
}

// number fits a constant within the precision of a half type's literal.
func number(want float64) pattern {
	return numberThat(func(got float64) bool { return math.Abs(got-want) <= 1e-5*math.Abs(want) })
}

func numberThat(fits func(float64) bool) pattern {
	return func(m *match, e *edge, rest func() bool) bool {
		got, leaf := numberOf(e, 0)
		return leaf != nil && fits(got) && noting(&m.numbers, leaf, rest)
	}
}

// numberOf looks through the few nodes with which exporters make a number of a leaf, which it returns too.
func numberOf(e *edge, depth int) (float64, *edge) {
	switch {
	case e == nil || depth > 3:
	case e.isConstant() && e.constant.Len() == 1 && e.constant.Rank() <= 1:
		return e.constant.Float(), e
	case e.maker.is("Cast") && e.maker.attributes["to"] == int(file.Number(tensor.Float32)) || e.maker.is("CastLike"):
		return numberOf(e.maker.inputs[0], depth+1)
	case e.maker.is("Sqrt"):
		square, leaf := numberOf(e.maker.inputs[0], depth+1)
		return math.Sqrt(square), leaf
	}
	return 0, nil
}

// product fits the product of three factors, however it is grouped.
func product(a, b, c pattern) pattern {
	return either(op("Mul", op("Mul", a, b), c), op("Mul", op("Mul", a, c), b), op("Mul", op("Mul", b, c), a))
}

// isClosed reports whether nothing else uses what the matched nodes give, besides the root.
func (m *match) isClosed(root *edge) bool {
	inside := map[*edge]int{}
	for _, n := range m.nodes {
		n.reads(func(e *edge) { inside[e]++ })
	}
	for _, n := range m.nodes {
		if slices.ContainsFunc(n.outputs, func(e *edge) bool { return e != nil && e != root && e.uses != inside[e] }) {
			return false
		}
	}
	return true
}
