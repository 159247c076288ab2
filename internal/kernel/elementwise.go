package kernel

import (
	"bytes"
	"context"
	"slices"

	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// An Op is an elementwise operation, as ops.go and math.go define them.
type Op uint8

// maxOps is the number of values that an Op can have.
const maxOps = 1 << 8

// loopsByType holds an op's plain Go loops by the type of its last operand.
type loopsByType map[tensor.DType]loop

// definitions is indexed by Op. Only define writes it, while the package's variables are initialized.
var definitions []loopsByType

//go:noinline // it has many callers, and programs are to stay small
func define(loops loopsByType) Op {
	if len(definitions) == maxOps {
		panic("kernel: too many elementwise ops; widen Op")
	}
	op := Op(len(definitions))
	definitions = append(definitions, loops)
	return op
}

// A loop computes n elements of dst from up to three operands. Where bit i of repeated is set, operand i is a
// single element that stands for all n. dst may be one of the operands, but must not overlap one otherwise.
type loop func(dst, a, b, c *byte, n, repeated int)

// maxRun bounds the elements of one call to a loop, since assembly cannot be preempted.
const maxRun = 1 << 15

// ErrDivisionByZero is how an op that [Op.MayFail] does so.
var ErrDivisionByZero = invalid.Argument("integer division by zero; mask the divisor, or cast to a float type")

// Elementwise applies op to operands that broadcast to the shape of out.
func Elementwise(ctx context.Context, op Op, out *tensor.Tensor, in ...*tensor.Tensor) error {
	n, last := out.Len(), in[len(in)-1]
	if n == 0 {
		return nil
	}
	if op.divides() && last.DType().IsInteger() && hasZero(last) {
		return ErrDivisionByZero
	}
	loop := active.loops[op][last.DType()]
	var first [3]*byte
	repeated, flat := 0, true
	for i, t := range in {
		data := t.Bytes()
		if size := t.DType().Size(); len(data) != n*size {
			repeated, flat = repeated|1<<i, flat && len(data) == size
		}
		first[i] = &data[0]
	}
	if flat && n <= maxRun {
		loop(&out.Bytes()[0], first[0], first[1], first[2], n, repeated)
		return nil
	}
	r := run{loop: loop, repeated: repeated}
	r.applyAll(ctx, out, in, flat)
	return ctx.Err()
}

// applyAll covers a result that takes more than one call: a long one, or one whose operands are not flat.
func (r *run) applyAll(ctx context.Context, out *tensor.Tensor, in []*tensor.Tensor, flat bool) {
	r.data[0], r.sizes[0] = out.Bytes(), out.DType().Size()
	for i, t := range in {
		r.data[i+1], r.sizes[i+1] = t.Bytes(), t.DType().Size()
	}
	if flat {
		shared, n := *r, out.Len()
		span := roundUp(spanOf(ctx, n), 64)
		cores.Share(ctx, ceilDiv(n, span), func(part int) {
			if ctx.Err() == nil {
				shared.applyPart(offsets{}, part*span, min((part+1)*span, n))
			}
		})
		return
	}
	shape := out.Shape()
	strides := [][]int{stridesOf(shape)}
	for _, t := range in {
		strides = append(strides, broadcastStrides(t.Shape(), shape))
	}
	whole, operands := *r, len(in)
	newWalk(shape, strides...).share(ctx, shape.Len(), func(part walk) {
		own := whole
		own.applyWalk(ctx, part, operands)
	})
}

func (r *run) applyWalk(ctx context.Context, w walk, operands int) {
	r.repeated = 0
	for i, start := range w.start {
		r.data[i] = r.data[i][start*r.sizes[i]:]
	}
	w.start = offsets{}
	if len(w.outer) == 1 && w.row.length <= shortRow && r.applyRepeating(ctx, w, operands) {
		return
	}
	for i := range operands {
		if w.row.steps[i+1] == 0 {
			r.repeated |= 1 << i
		}
	}
	for start := range w.rows {
		if ctx.Err() != nil {
			return
		}
		r.apply(start, w.row.length)
	}
}

// shortRow is the longest row that is not worth a call of its own.
const shortRow = 256

// applyRepeating joins short rows into long ones, if each operand is whole or else the same in every row, as a bias is.
func (r *run) applyRepeating(ctx context.Context, w walk, operands int) bool {
	length, rows := w.row.length, w.outer[0].length
	for i := 1; i <= operands; i++ {
		if step := w.outer[0].steps[i]; step != 0 && (step != length || w.row.steps[i] != 1) {
			return false
		}
	}
	scratch := takeWorkspace(tensor.Uint8)
	defer scratch.release()
	span := min(rows, 4*shortRow/length) * length
	for i := 1; i <= operands; i++ {
		if w.outer[0].steps[i] == 0 {
			copies := scratch.area(i, span*r.sizes[i])
			Fill(copies, r.data[i])
			r.data[i] = copies
		}
	}
	for done := 0; done < rows*length && ctx.Err() == nil; done += span {
		var start offsets
		for i, step := range w.outer[0].steps {
			start[i] = done / length * step
		}
		r.apply(start, min(span, rows*length-done))
	}
	return true
}

// Combine applies a binary op to runs of elements: a and b are as long as dst, or b is a single element.
func Combine(op Op, dtype tensor.DType, dst, a, b []byte) {
	loop, size := active.loops[op][dtype], dtype.Size()
	for start := 0; start < len(dst); start += maxRun * size {
		stop := min(start+maxRun*size, len(dst))
		if len(b) == size {
			loop(&dst[start], &a[start:stop][0], &b[0], nil, (stop-start)/size, 0b10)
		} else {
			loop(&dst[start], &a[start:stop][0], &b[start:stop][0], nil, (stop-start)/size, 0)
		}
	}
}

// inPlace applies a unary op to elements of the workspace's type.
func (w *workspace) inPlace(op Op, data []byte) {
	for part := range slices.Chunk(data, maxRun*w.size) {
		active.loops[op][w.dtype](&part[0], &part[0], nil, nil, len(part)/w.size, 0)
	}
}

// A run is a loop with its result, at index 0, and its operands. It checks the bounds that assembly does not.
type run struct {
	loop     loop
	data     [4][]byte
	sizes    offsets
	repeated int
}

func (r *run) apply(start offsets, n int) {
	for done := 0; done < n; done += maxRun {
		r.applyPart(start, done, n)
	}
}

// applyPart does up to maxRun of the n elements, after those that are done.
func (r *run) applyPart(start offsets, done, n int) {
	count := min(maxRun, n-done)
	var first [4]*byte
	for i, size := range r.sizes {
		switch {
		case size == 0:
		case r.repeated<<1>>i&1 != 0:
			first[i] = &r.data[i][start[i]*size:][:size][0]
		default:
			first[i] = &r.data[i][(start[i]+done)*size:][:count*size][0]
		}
	}
	r.loop(first[0], first[1], first[2], first[3], count, r.repeated)
}

func hasZero(t *tensor.Tensor) bool {
	size := t.DType().Size()
	zero := make([]byte, size)
	for data := t.Bytes(); len(data) > 0; data = data[size:] {
		if bytes.HasPrefix(data, zero) {
			return true
		}
	}
	return false
}
