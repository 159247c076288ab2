package ops

// A Transposed names an operand of [MatMul] whose last two axes are to be swapped, which costs no copy.
type Transposed uint8

// The operands of [MatMul].
const (
	TransposeA Transposed = 1 << iota
	TransposeB
)

// MatMul multiplies the matrices in the last two axes of a and b. Their other axes broadcast.
func MatMul(s *Scope, a, b Handle, transposed ...Transposed) Handle {
	var all Transposed
	for _, t := range transposed {
		all |= t
	}
	return apply(s, "MatMul", attrs{"transpose_a": all&TransposeA != 0, "transpose_b": all&TransposeB != 0}, a, b)
}
