package kernels

import (
	"github.com/lockstep/lockstep/internal/gpu/backend"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// A Factor is an operand of a product: matrices in the last two axes of a layout.
type Factor struct {
	Array
	Layout kernel.Layout
}

// factorOf returns all of an array, with its matrices transposed if asked.
func factorOf(a Array, transposed bool) Factor {
	return Factor{a, kernel.FactorOf(kernel.View{Layout: layoutOf(a)}, transposed).Layout}
}

// asMatrix is factorOf for an array that is cut into rows of so many columns.
func asMatrix(a Array, columns int, transposed bool) Factor {
	return factorOf(a.as(a.Len()/columns, columns), transposed)
}

// axis returns the length and the stride of the rows for 2, and of the columns for 1.
func (f Factor) axis(fromEnd int) (length, stride int) {
	last := len(f.Layout.Shape) - fromEnd
	return f.Layout.Shape[last], f.Layout.Strides[last]
}

// batchStrides returns those that show the factor's batch in a shape that it broadcasts to.
func (f Factor) batchStrides(batch tensor.Shape) []int {
	own := f.Layout.Shape[:len(f.Layout.Shape)-2]
	strides := make([]int, len(batch))
	for axis, length := range own {
		if length > 1 {
			strides[len(batch)-len(own)+axis] = f.Layout.Strides[axis]
		}
	}
	return strides
}

func matMul(l *Launcher, c call) {
	l.MatMul(c.out[0], factorOf(c.in[0], c.attrs.Bool("transpose_a")), factorOf(c.in[1], c.attrs.Bool("transpose_b")), Epilogue{})
}

// MatMul multiplies the matrices of a and b, whose other axes broadcast. b may be of a half type if a is float32.
func (l *Launcher) MatMul(out Array, a, b Factor, epilogue Epilogue) {
	depth, _ := a.axis(1)
	l.multiplyMatrices(&product{out: out, order: kernel.ProductOrder(depth), epilogue: epilogue}, a, b)
}

// matricesOf returns the variant of the kernels that multiply a type by one that is stored as another.
func matricesOf(dtype, stored tensor.DType) variant {
	v := variant{header: "matrices.h", dtype: wrapping(dtype), defines: "#define Stored T\n#define WIDENED\n"}
	if stored != dtype {
		v.defines = "#define Stored ushort\n" + define("WIDENED", "from_"+stored.String())
	}
	return v
}

// multiplyMatrices completes a product that has its result and its order, and computes it.
func (l *Launcher) multiplyMatrices(p *product, a, b Factor) {
	out, batch := p.out, p.out.Shape[:len(p.out.Shape)-2]
	if out.Len() == 0 {
		return
	}
	// One matrix on the right makes a batch one tall product, if its rows lie evenly apart.
	if depth, _ := a.axis(1); len(batch) > 0 && a.Layout.Shape.Len() > 0 && b.Layout.Shape[:len(b.Layout.Shape)-2].Len() == 1 {
		if tall, ok := a.Layout.Reshape(tensor.Shape{a.Layout.Shape.Len() / depth, depth}); ok && tall.HoldsMatrices() {
			a.Layout, batch = tall, nil
			b.Layout.Shape, b.Layout.Strides = b.Layout.Shape[len(b.Layout.Shape)-2:], b.Layout.Strides[len(b.Layout.Strides)-2:]
		}
	}
	var aRow, aLevel, bLevel, bColumn int
	p.rows, aRow = a.axis(2)
	p.depth, aLevel = a.axis(1)
	_, bLevel = b.axis(2)
	p.columns, bColumn = b.axis(1)
	p.variant, p.leftAlongDepth, p.rightAlongDepth = matricesOf(a.DType, b.DType), aLevel == 1, bLevel == 1
	batches := newWalk(batch, a.batchStrides(batch), b.batchStrides(batch))
	if l.queue.Hardware().Multiplier != nil && p.depth > 0 && a.DType == tensor.Float32 && b.DType == tensor.Float32 {
		l.multiplyByVendor(p, a, b, batches)
		return
	}
	batches.launches(maxAxes, func(part walk, done int, starts []int) {
		p.batches, p.out = part.length(), out.from(done*p.rows*p.columns)
		p.factors = []arguments{part.arguments("a_strides", "b_strides"), {
			"a": a.from(a.Layout.Offset + starts[0]), "a_row": aRow, "a_level": aLevel,
			"b": b.from(b.Layout.Offset + starts[1]), "b_column": bColumn, "b_level": bLevel,
		}}
		l.multiply(p)
	})
}

// multiplyByVendor gives a library the products, in batches whose matrices lie evenly apart.
func (l *Launcher) multiplyByVendor(p *product, a, b Factor, batches walk) {
	batches.launches(1, func(part walk, done int, starts []int) {
		matrices := func(f Factor, operand int) backend.Matrices {
			m := f.matrices(starts[operand])
			if len(part.shape) > 0 {
				m.Step = part.strides[operand][0]
			}
			return m
		}
		c := asMatrix(p.out, p.columns, false).matrices(done * p.rows * p.columns)
		c.Step = p.rows * p.columns
		if l.err == nil {
			l.fail(l.queue.Hardware().Multiplier.Multiply(backend.Product{
				A: matrices(a, 0), B: matrices(b, 1), C: c,
				Rows: p.rows, Columns: p.columns, Depth: p.depth, Batch: part.length(), Accumulate: p.accumulates,
			}))
		}
	})
	l.finish(p.out, p.epilogue)
}

// matrices returns the factor's first matrix from some element on.
func (f Factor) matrices(start int) backend.Matrices {
	rows, rowStride := f.axis(2)
	columns, columnStride := f.axis(1)
	m := backend.Matrices{Memory: f.Memory, Offset: f.from(f.Layout.Offset + start).Offset, Stride: max(rowStride, columns)}
	if columns > 1 && columnStride != 1 {
		m.Transposed, m.Stride = true, max(columnStride, rows)
	}
	return m
}

// finish takes sums through an epilogue in place.
func (l *Launcher) finish(sums Array, e Epilogue) {
	if e.Bias != nil {
		l.apply(kernel.Add, sums, sums, *e.Bias)
	}
	if e.Relu {
		l.apply(kernel.Relu, sums, sums)
	}
}
