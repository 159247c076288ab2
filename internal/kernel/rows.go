package kernel

import (
	"math"
	"slices"
	"unsafe"

	"github.com/lockstep/lockstep/internal/elementary"
	"github.com/lockstep/lockstep/tensor"
)

// Fused kernels work on rows in the cache, through the loops of elementwise ops. So they have SIMD, and the same bits,
// wherever those have.

// Loops that only fused kernels use.
var (
	// larger is Maximum without the cost of its care for NaN, which a softmax finds anyway.
	larger = define(loopsByType{tensor.Float32: binary(largerOf[float32]), tensor.Float64: binary(largerOf[float64])})
	// expBelow gives e to the power a - b, where a is at most b.
	expBelow = define(loopsByType{
		tensor.Float32: binary(expBelow32),
		tensor.Float64: binary(func(a, b float64) float64 { return elementary.Exp(a - b) }),
	})
)

func largerOf[T float](a, b T) T {
	if a < b {
		return b
	}
	return a
}

// A rowMath computes on short slices of one type. Its zero value is not usable.
type rowMath[T float] struct {
	dtype  tensor.DType
	number *[2]T // holds the scalar operands, which would otherwise escape to the heap
}

func rowMathOf[T float](w *workspace) rowMath[T] {
	return rowMath[T]{w.dtype, (*[2]T)(unsafe.Pointer(&w.scalars))}
}

// scratch returns a workspace's area as n elements.
func scratch[T float](w *workspace, purpose, n int) []T { return cast[T](w.area(purpose, n*w.size)) }

// carve takes n elements off the start of some memory, and leaves the rest on a cache line if the whole was.
func carve[T float](memory *[]T, n int) []T {
	taken := (*memory)[:n:n]
	*memory = (*memory)[carved(n):]
	return taken
}

// carved returns the elements that carve uses up for the given lengths.
func carved(lengths ...int) (total int) {
	for _, n := range lengths {
		total += roundUp(n, 16)
	}
	return total
}

// apply sets dst to op(a, b), for operands that are at least as long.
func (m rowMath[T]) apply(op Op, dst, a, b []T) {
	loop := active.loops[op][m.dtype]
	for len(dst) > maxRun {
		loop(first(dst), first(a[:maxRun]), first(b[:maxRun]), nil, maxRun, 0)
		dst, a, b = dst[maxRun:], a[maxRun:], b[maxRun:]
	}
	loop(first(dst), first(a[:len(dst)]), first(b[:len(dst)]), nil, len(dst), 0)
}

// applyScalar is apply for one b.
func (m rowMath[T]) applyScalar(op Op, dst, a []T, b T) {
	loop := active.loops[op][m.dtype]
	m.number[0] = b
	for len(dst) > maxRun {
		loop(first(dst), first(a[:maxRun]), first(m.number[:]), nil, maxRun, 0b10)
		dst, a = dst[maxRun:], a[maxRun:]
	}
	loop(first(dst), first(a[:len(dst)]), first(m.number[:]), nil, len(dst), 0b10)
}

// foldRows combines rows of the given width in a balanced tree, until there are at most so many, and returns those. Spare
// must be half as long as the rows, and may be them.
func (m rowMath[T]) foldRows(op Op, rows, spare []T, width, most int) []T {
	for len(rows) > most*width {
		half := len(rows) / width / 2 * width
		m.apply(op, spare[:half], rows, rows[half:])
		if len(rows) > 2*half {
			m.apply(op, spare[:width], spare, rows[2*half:])
		}
		rows = spare[:half]
	}
	return rows
}

// A foldLoop combines some rows of float32 from the first to the last. Their width is in bytes, and a multiple of 32.
type foldLoop func(dst, src *byte, rows, width int)

// foldDown sets dst to a few rows of its width, combined in order. The op is Add or larger, and the rows are whole vectors.
func (m rowMath[T]) foldDown(op Op, dst, rows []T) {
	loop := active.largestDown
	if op == Add {
		loop = active.sumDown
	}
	if loop != nil && m.dtype == tensor.Float32 {
		loop(first(dst), first(rows), len(rows)/len(dst), 4*len(dst))
		return
	}
	for done := copy(dst, rows); done < len(rows); done += len(dst) {
		m.apply(op, dst, dst, rows[done:])
	}
}

// fold is foldRows for single elements, of which there are some. The op is Add or larger.
func (m rowMath[T]) fold(op Op, row, spare []T) T {
	const few = 8 // are not worth a call
	row = m.foldRows(op, row, spare, 1, few)
	result := row[0]
	for _, x := range row[1:] {
		if op == Add {
			result += x
		} else {
			result = largerOf(result, x)
		}
	}
	return result
}

// dot returns the sum of the products of two rows. It overwrites as much spare memory.
func (m rowMath[T]) dot(a, b, spare []T) T {
	products := spare[:len(a)]
	m.apply(Mul, products, a, b)
	return m.fold(Add, products, products)
}

// applyRepeated applies an op to dst in place, with the pattern again and again as its second operand.
func (m rowMath[T]) applyRepeated(op Op, dst, pattern []T) {
	for part := range slices.Chunk(dst, len(pattern)) {
		m.apply(op, part, part, pattern)
	}
}

// lowest returns the most negative number that is finite.
func lowest[T float]() T {
	if tensor.DTypeOf[T]() == tensor.Float32 {
		return -math.MaxFloat32
	}
	return T(math.Nextafter(math.Inf(-1), 0))
}
