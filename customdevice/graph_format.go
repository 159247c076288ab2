package customdevice

import (
	"fmt"
	"strings"

	"github.com/lockstep/lockstep/internal/plaintext"
)

// String formats the graph with a line for each node:
//
//	graph "double"(%0 float32[2]) {
//		%1 float32[2] = Add(%0, %0) // app/main.go:12
//		return %1
//	}
func (g *Graph) String() string {
	var text strings.Builder
	inputs := make([]Value, g.inputs)
	for i := range inputs {
		inputs[i] = Value(i)
	}
	fmt.Fprintf(&text, "graph %q(%s) {\n", g.name, g.list(inputs, true))
	for _, n := range g.nodes {
		text.WriteByte('\t')
		if len(n.Results) > 0 {
			text.WriteString(g.list(n.Results, true) + " = ")
		}
		fmt.Fprintf(&text, "%s(%s)", n.label(), g.list(n.Operands, false))
		if n.Line != "" {
			text.WriteString(" // " + plaintext.Of(n.Line))
		}
		text.WriteByte('\n')
	}
	fmt.Fprintf(&text, "\treturn %s\n}", g.list(g.outputs, false))
	return text.String()
}

func (g *Graph) list(values []Value, typed bool) string {
	names := make([]string, len(values))
	for i, v := range values {
		if names[i] = fmt.Sprintf("%%%d", v); typed {
			names[i] += " " + g.types[v].String()
		}
	}
	return strings.Join(names, ", ")
}

func (n Node) label() string {
	if len(n.Op.Attrs) == 0 {
		return plaintext.Of(n.Op.Name)
	}
	return plaintext.Of(n.Op.Name) + "{" + plaintext.Of(n.Op.Attrs.String()) + "}"
}

// DOT formats the graph for Graphviz.
func (g *Graph) DOT() string {
	var text strings.Builder
	escape := strings.NewReplacer(`\`, `\\`, `"`, `\"`, `&`, `&amp;`).Replace
	makers := make([]string, len(g.types))
	vertex := func(id, shape, label string, operands []Value) {
		fmt.Fprintf(&text, "\t%s [shape=%s, label=\"%s\"];\n", id, shape, escape(label))
		for _, v := range operands {
			fmt.Fprintf(&text, "\t%s -> %s [label=\"%v\"];\n", makers[v], id, g.types[v])
		}
	}
	fmt.Fprintf(&text, "digraph {\n\tlabel=\"%s\";\n", escape(plaintext.Of(g.name)))
	for i := range g.inputs {
		makers[i] = fmt.Sprint("in", i)
		vertex(makers[i], "ellipse", fmt.Sprint("input ", i), nil)
	}
	for i, n := range g.nodes {
		vertex(fmt.Sprint("op", i), "box", n.label(), n.Operands)
		for _, v := range n.Results {
			makers[v] = fmt.Sprint("op", i)
		}
	}
	for i := range g.outputs {
		vertex(fmt.Sprint("out", i), "ellipse", fmt.Sprint("output ", i), g.outputs[i:i+1])
	}
	return text.String() + "}\n"
}
