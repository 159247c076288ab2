package kernel

import (
	"context"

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
	m, n, k int
	bias    []byte // in whole vectors, or nil
	relu    bool
}

// MatMul multiplies the matrices in the last two axes of a and b, whose other axes broadcast.
func MatMul(ctx context.Context, out, a, b *tensor.Tensor, transposeA, transposeB bool, epilogue Epilogue) error {
	if a.Len() == 0 || b.Len() == 0 {
		return epilogue.ofNothing(ctx, out)
	}
	batch, m, n := matrices(out)
	batchA, rowsA, columnsA := matrices(a)
	batchB, _, columnsB := matrices(b)
	k := rowsA * columnsA / m
	if batchB.Len() == 1 && !transposeA {
		m, batch, batchA, batchB = m*batch.Len(), nil, nil, nil // one tall product packs b once
	}
	w := takeWorkspace(out.DType())
	defer w.release()
	whole := strip{matrix{a.Bytes(), columnsA, transposeA}, matrix{data: out.Bytes(), stride: n}, m}
	mul := w.multiply(ctx, matrix{b.Bytes(), columnsB, transposeB}, n, k, whole)
	mul.bias, mul.relu = w.paddedBias(epilogue), epilogue.Relu
	if batch.Len() == 1 {
		mul.run()
	} else {
		mul.runBatch(batch, stridesOf(batch), broadcastStrides(batchA, batch), broadcastStrides(batchB, batch), [3]int{m * n, m * k, n * k})
	}
	return ctx.Err()
}

// StackedMatMul is [MatMul] for several left operands and one matrix on the right, which it reads only once.
func StackedMatMul(ctx context.Context, outs, lefts []*tensor.Tensor, b *tensor.Tensor, transposeB bool, epilogue Epilogue) error {
	_, k, n := matrices(b)
	right := matrix{b.Bytes(), n, transposeB}
	if transposeB {
		k, n = n, k
	}
	w := takeWorkspace(b.DType())
	defer w.release()
	mul := w.multiply(ctx, right, n, k)
	mul.bias, mul.relu = w.paddedBias(epilogue), epilogue.Relu
	for i, a := range lefts {
		if a.Len() > 0 {
			mul.add(strip{matrix{data: a.Bytes(), stride: k}, matrix{data: outs[i].Bytes(), stride: n}, a.Len() / k})
		}
	}
	if mul.m > 0 {
		mul.run()
	}
	return ctx.Err()
}

func matrices(t *tensor.Tensor) (batch tensor.Shape, rows, columns int) {
	shape := t.Shape()
	return shape[:len(shape)-2], shape[len(shape)-2], shape[len(shape)-1]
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
	g := mul.cut(mul.partsFor(mul.ctx))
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

// runBatch is run for each matrix of a batch. The strides are those of c, a and b, in units of the given numbers of elements.
func (mul *multiplication) runBatch(batch tensor.Shape, cStrides, aStrides, bStrides []int, units [3]int) {
	count, size, first := batch.Len(), mul.dtype.Size(), mul.strips[0]
	parts := min(count, partsFor(mul.ctx, count*mul.cost()))
	cores.Share(mul.ctx, parts, func(part int) {
		w := takeWorkspace(mul.dtype)
		defer w.release()
		own := w.multiply(mul.ctx, mul.b, mul.n, mul.k, first)
		own.bias, own.relu = mul.bias, mul.relu
		whole, alone := own.cut(1), parts == count
		for index := count * part / parts; index < count*(part+1)/parts && mul.ctx.Err() == nil; index++ {
			own.strips[0].c.data = first.c.data[offsetOf(index, batch, cStrides)*units[0]*size:]
			own.strips[0].a.data = first.a.data[offsetOf(index, batch, aStrides)*units[1]*size:]
			own.b.data = mul.b.data[offsetOf(index, batch, bStrides)*units[2]*size:]
			if alone { // so it may be worth several cores
				own.run()
				continue
			}
			for i := range whole.count() {
				own.compute(w, whole.part(i), nil)
			}
		}
	})
}

// offsetOf returns where the element of a shape lies that comes at the given index in row-major order.
func offsetOf(index int, shape tensor.Shape, strides []int) (offset int) {
	for axis := len(shape) - 1; axis >= 0; axis-- {
		offset += index % shape[axis] * strides[axis]
		index /= shape[axis]
	}
	return offset
}
