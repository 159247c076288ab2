package operator

import (
	"math"
	"slices"
	"strings"
	"unicode"

	"github.com/lockstep/lockstep/onnx/internal/array"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func productOperators() []*Operator {
	return []*Operator{
		{Name: "MatMul", Inputs: "A B", Compute: one(func(_ *Node, in []Array) Array { return in[0].MatMul(in[1]) })},
		{Name: "Gemm", Inputs: "A B C?", Attributes: "alpha beta transA transB broadcast", Compute: widened(one(gemm))},
		{Name: "Einsum", Inputs: "Inputs...", Attributes: "equation", Compute: widened(one(einsum))},
	}
}

func gemm(n *Node, in []Array) Array {
	factor := func(x Array, flag string) Array {
		require(x.Rank() == 2, "an input is %v, and must be a matrix", x)
		if n.Bool(flag, false) {
			return x.Transpose(1, 0)
		}
		return x
	}
	scaled := func(x Array, name string) Array {
		if by := n.Float(name, 1); x.DType().IsInteger() && by != math.Trunc(by) {
			return x.Cast(tensor.Float64).Times(by).Cast(x.DType())
		}
		return x.Times(n.Float(name, 1))
	}
	y := scaled(factor(in[0], "transA").MatMul(factor(in[1], "transB")), "alpha")
	if in[2].IsZero() || n.Float("beta", 1) == 0 {
		return y
	}
	return y.Add(scaled(in[2], "beta"))
}

// A term is an operand of Einsum, with a letter for each axis. Those of an ellipsis are control characters, counted from its end.
type term struct {
	Array
	letters []rune
}

func einsum(n *Node, in []Array) Array {
	equation := strings.ReplaceAll(attribute(n.Attributes, "equation", ""), " ", "")
	left, right, explicit := strings.Cut(equation, "->")
	subscripts := strings.Split(left, ",")
	require(len(subscripts) == len(in), "the equation %q is not for %d inputs", equation, len(in))
	terms, unnamed := make([]term, len(in)), 0
	for i, x := range in {
		count := x.Rank() - len(strings.Replace(subscripts[i], "...", "", 1))
		letters := lettersOf(subscripts[i], count)
		require(len(letters) == x.Rank(), "the subscripts %q do not fit %v", subscripts[i], x)
		terms[i], unnamed = term{x, letters}.withoutRepeats(), max(unnamed, count)
	}
	if !explicit {
		right = "..."
		for _, letter := range slices.Sorted(slices.Values([]rune(left))) {
			if unicode.IsLetter(letter) && strings.Count(left, string(letter)) == 1 {
				right += string(letter)
			}
		}
	}
	final := lettersOf(right, unnamed)
	result := terms[0]
	for i := 1; i < len(terms); i++ {
		needed := slices.Clone(final)
		for _, later := range terms[i+1:] {
			needed = append(needed, later.letters...)
		}
		result = contract(result, terms[i], needed)
	}
	return result.summedTo(final).arranged(final)
}

func lettersOf(subscripts string, unnamed int) []rune {
	before, after, found := strings.Cut(subscripts, "...")
	require(!strings.ContainsFunc(before+after, func(r rune) bool { return r > 'z' || !unicode.IsLetter(r) }), "the subscripts %q are not letters", subscripts)
	letters := []rune(before)
	for i := unnamed; found && i > 0; i-- {
		letters = append(letters, rune(i))
	}
	return append(letters, []rune(after)...)
}

// withoutRepeats takes the diagonal of any two axes that have one letter.
func (t term) withoutRepeats() term {
	for second, letter := range t.letters {
		first := slices.Index(t.letters, letter)
		if first == second {
			continue
		}
		length := t.Dim(first)
		require(length == t.Dim(second), "the axes of %v that share a letter differ in length", t.Array)
		square := t.MoveAxis(second, first+1).Merge(first, first+2)
		return term{square.Slice(first, 0, length, length+1), slices.Delete(slices.Clone(t.letters), second, second+1)}.withoutRepeats()
	}
	return t
}

// summedTo sums over the axes whose letters are not among the given ones.
func (t term) summedTo(kept []rune) term {
	var axes []int
	for axis, letter := range t.letters {
		if !slices.Contains(kept, letter) {
			axes = append(axes, axis)
		}
	}
	return term{t.Reduce(ops.Sum, axes...).Squeeze(axes...), among(t.letters, kept, true)}
}

func among(letters, others []rune, inside bool) []rune {
	return slices.DeleteFunc(slices.Clone(letters), func(letter rune) bool { return slices.Contains(others, letter) != inside })
}

func (t term) arranged(letters []rune) Array {
	order := make([]int, len(letters))
	for i, letter := range letters {
		order[i] = slices.Index(t.letters, letter)
		require(order[i] >= 0, "no input has the output's subscript %q", letter)
	}
	return t.Transpose(order...)
}

// contract multiplies two terms as matrices, and sums over the letters that are not needed later.
func contract(a, b term, needed []rune) term {
	a = a.summedTo(slices.Concat(needed, b.letters))
	b = b.summedTo(slices.Concat(needed, a.letters))
	common := among(a.letters, b.letters, true)
	shared, summed := among(common, needed, true), among(common, needed, false)
	rows, columns := among(a.letters, common, false), among(b.letters, common, false)
	left, right := a.arranged(slices.Concat(shared, rows, summed)), b.arranged(slices.Concat(shared, columns, summed))
	depth := array.Broadcast(left.Shape()[left.Rank()-len(summed):], right.Shape()[right.Rank()-len(summed):])
	matrix := func(x Array, own int) (Array, []int) {
		start, stop := len(shared), len(shared)+own
		return x.Expand(depth...).Merge(stop, x.Rank()).Merge(start, stop), x.Shape()[start:stop]
	}
	left, rowLengths := matrix(left, len(rows))
	right, columnLengths := matrix(right, len(columns))
	return term{left.MatMul(right.MoveAxis(-1, -2)).Cut(-1, columnLengths...).Cut(len(shared), rowLengths...), slices.Concat(shared, rows, columns)}
}
