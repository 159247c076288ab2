package kernel

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/tensor"
)

// A matrix is stored row by row or, if transposed, column by column. The stride is in elements.
type matrix struct {
	data       []byte
	stride     int
	transposed bool
}

func (m matrix) from(row, column, size int) []byte {
	if m.transposed {
		row, column = column, row
	}
	return m.data[(row*m.stride+column)*size:]
}

// steps returns the bytes from one row to the next, and from one column to the next.
func (m matrix) steps(size int) (row, column int) {
	if m.transposed {
		return size, m.stride * size
	}
	return m.stride * size, size
}

// turned returns the matrix's transpose.
func (m matrix) turned() matrix { return matrix{m.data, m.stride, !m.transposed} }

// A strip is some rows of a left operand, and of the result that they give.
type strip struct {
	a, c matrix
	rows int
}

// A multiplication is c = a·b for one k×n matrix b, and m rows of a and c in all.
type multiplication struct {
	ctx     context.Context
	dtype   tensor.DType
	strips  []strip
	b       matrix
	packed  []byte // all of b in panels, or nil
	m, n, k int
	bias    []byte // in whole vectors, or nil
	relu    bool
	sparse  bool // a's zeros are worth skipping
	adds    bool // the product is added to what c holds, which takes a k of one chain, in one block
}

// A Factor is an operand of a product: matrices in the last two axes of a view, which must hold them.
type Factor struct {
	View
	Packed []byte // what [Pack] has made of a matrix on the right, or nil
}

// FactorOf returns a view as a factor, with its matrices transposed if asked.
func FactorOf(v View, transposed bool) Factor {
	if last := len(v.Shape) - 1; transposed {
		v.Shape, v.Strides = slices.Clone(v.Shape), slices.Clone(v.Strides)
		slices.Reverse(v.Shape[last-1:])
		slices.Reverse(v.Strides[last-1:])
	}
	return Factor{View: v}
}

func (f *Factor) sizes() (batch tensor.Shape, rows, columns int) { return splitMatrices(f.Shape) }

func splitMatrices(shape tensor.Shape) (batch tensor.Shape, rows, columns int) {
	return shape[:len(shape)-2], shape[len(shape)-2], shape[len(shape)-1]
}

// matrix returns the first of the factor's matrices, which must have elements.
func (f *Factor) matrix() matrix {
	last := len(f.Shape) - 1
	if f.isUnit(last) {
		return matrix{f.data(), max(f.Strides[last-1], 1), false}
	}
	return matrix{f.data(), f.Strides[last], true}
}

// batchStrides returns the strides that show the factor's batch in a shape that it broadcasts to.
func (f *Factor) batchStrides(batch tensor.Shape) []int {
	own, _, _ := f.sizes()
	strides := make([]int, len(batch))
	for axis, length := range own {
		if length > 1 {
			strides[len(batch)-len(own)+axis] = f.Strides[axis]
		}
	}
	return strides
}

// MatMul multiplies the matrices of a and b, whose other axes broadcast.
func MatMul(ctx context.Context, out *tensor.Tensor, a, b Factor, epilogue Epilogue) error {
	if a.Shape.Len() == 0 || b.Shape.Len() == 0 {
		return epilogue.ofNothing(ctx, out)
	}
	batchB, k, n := b.sizes()
	if batchB.Len() == 1 {
		return StackedMatMul(ctx, []*tensor.Tensor{out}, []Factor{a}, b, epilogue)
	}
	batch, m, _ := splitMatrices(out.Shape())
	w := takeWorkspace(out.DType())
	defer w.release()
	mul := w.multiply(ctx, b.matrix(), n, k, strip{a.matrix(), matrix{data: out.Bytes(), stride: n}, m})
	mul.bias, mul.relu = w.paddedBias(epilogue), epilogue.Relu
	mul.runBatch(slices.Clone(batch), a.batchStrides(batch), b.batchStrides(batch))
	return ctx.Err()
}

// StackedMatMul is [MatMul] for several left operands and one matrix on the right, which must have elements. It is one tall
// product, and so reads that matrix only once.
func StackedMatMul(ctx context.Context, outs []*tensor.Tensor, lefts []Factor, b Factor, epilogue Epilogue) error {
	_, k, n := b.sizes()
	w := takeWorkspace(b.Tensor.DType())
	defer w.release()
	mul := w.multiply(ctx, b.matrix(), n, k)
	mul.packed, mul.bias, mul.relu = b.Packed, w.paddedBias(epilogue), epilogue.Relu
	for i, a := range lefts {
		if a.Shape.Len() > 0 {
			mul.addAll(a, outs[i].Bytes())
		}
	}
	if mul.m > 0 {
		mul.run()
	}
	return ctx.Err()
}

// addAll adds the rows of all of a's matrices, in as few strips as it can.
func (mul *multiplication) addAll(a Factor, c []byte) {
	if len(a.Shape) > 2 {
		tall, ok := a.Reshape(tensor.Shape{a.Shape.Len() / mul.k, mul.k})
		if ok && tall.HoldsMatrices() {
			a.Layout = tall
		}
	}
	batch, rows, _ := a.sizes()
	first, size := a.matrix(), mul.dtype.Size()
	for index := range batch.Len() {
		own := first
		own.data = first.data[offsetOf(index, batch, a.Strides)*size:]
		mul.add(strip{own, matrix{data: c[index*rows*mul.n*size:], stride: mul.n}, rows})
	}
}

// multiply returns the workspace's multiplication, made anew.
func (w *workspace) multiply(ctx context.Context, b matrix, n, k int, strips ...strip) *multiplication {
	mul := &w.multiplication
	*mul = multiplication{ctx: ctx, dtype: w.dtype, strips: mul.strips[:0], b: b, n: n, k: k}
	for _, s := range strips {
		mul.add(s)
	}
	return mul
}

func (mul *multiplication) add(s strip) {
	mul.strips = append(mul.strips, s)
	mul.m += s.rows
}

// run computes the whole result, on as many cores as it is worth.
func (mul *multiplication) run() {
	mul.sparse = mul.isSparse()
	threads := threadsFor(mul.ctx, mul.cost())
	if threads > 1 {
		threads = min(threads, cores.Free(mul.ctx)) // each part packs its operands anew
	}
	g := mul.cut(threads)
	if g.count() == 1 {
		mul.computePart(g.part(0))
		return
	}
	cores.Share(mul.ctx, g.count(), func(index int) { mul.computePart(g.part(index)) })
}

func (mul *multiplication) computePart(r rectangle) {
	w := takeWorkspace(mul.dtype)
	defer w.release()
	mul.compute(w, r, nil)
}

// offsetOf returns where the element of a shape lies that comes at the given index in row-major order.
func offsetOf(index int, shape tensor.Shape, strides []int) (offset int) {
	for axis := len(shape) - 1; axis >= 0; axis-- {
		offset += index % shape[axis] * strides[axis]
		index /= shape[axis]
	}
	return offset
}
