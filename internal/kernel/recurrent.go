package kernel

import (
	"context"

	"github.com/lockstep/lockstep/tensor"
)

// The cells take the steps of their ops' decompositions, and give their bits. A gradient that is carried from position to
// position tends to vanish, and is flushed to zero before it has spent long among the slow denormal numbers.

// These take the gradient of a product, its other factor, and the factor that is a sigmoid or a tanh. They give the
// gradient of that function's argument.
var (
	throughSigmoid = define(loopsByType{tensor.Float32: through(sigmoidSlope[float32]), tensor.Float64: through(sigmoidSlope[float64])})
	throughTanh    = define(loopsByType{tensor.Float32: through(tanhSlope[float32]), tensor.Float64: through(tanhSlope[float64])})
)

func sigmoidSlope[T float](y T) T { return y * (1 - y) }
func tanhSlope[T float](y T) T    { return 1 - T(y*y) }

func through[T float](slope func(T) T) loop {
	return func(dst, a, b, c *byte, n, repeated int) {
		out := sliceAt[T](dst, n)
		x, xMask := operand[T](a, n, repeated)
		y, yMask := operand[T](b, n, repeated>>1)
		z, zMask := operand[T](c, n, repeated>>2)
		for i := range out {
			out[i] = x[i&xMask] * y[i&yMask] * slope(z[i&zMask])
		}
	}
}

// A History is what a recurrent cell saves of each position for its gradient.
type History struct {
	Gates        *tensor.Tensor // four vectors
	Hidden, Cell *tensor.Tensor // the state that came to the position; a GRU has no Cell
}

// A cellJob is the work of an LSTM on one row at one position. In a gradient's, the inputs, the outputs and the state
// are gradients, and the product is the left operand of the next.
type cellJob struct {
	inputs, gates, product          *byte // four vectors each
	outputs, savedHidden, savedCell *byte
	hidden, memory, spare           *byte

	width int // of a vector, in bytes
	ahead int // from this position's outputs to those of the row that comes next
}

// fused returns what does all of a row's loops in one call, or nil if they must be called one by one.
func (s Scan) fused(routine func(*cellJob), outputs, hidden, memory *tensor.Tensor, saved History, inputs *tensor.Tensor) rowWork {
	dtype := s.Weight.DType()
	width := s.Weight.Shape()[1] * dtype.Size()
	if routine == nil || dtype != tensor.Float32 || width%active.tilers[dtype].vector != 0 {
		return nil
	}
	return func(u *unit, row, at int, product []byte) {
		job, start := &u.job, at*width
		job.inputs, job.gates, job.product = &inputs.Bytes()[4*start], &saved.Gates.Bytes()[4*start], &product[0]
		job.outputs, job.savedCell = &outputs.Bytes()[start], &saved.Cell.Bytes()[start]
		if saved.Hidden != nil { // which a gradient does not need
			job.savedHidden = &saved.Hidden.Bytes()[start]
		}
		job.hidden, job.memory, job.spare = &hidden.Bytes()[row*width], &memory.Bytes()[row*width], &u.spare[0]
		job.width, job.ahead = width, (u.next-at)*width
		routine(job)
	}
}

// LSTM takes the inputs' share of the gates. It turns the first state, in hidden and memory, into the last. The saved
// gates may lie where the inputs do.
func (s Scan) LSTM(ctx context.Context, outputs, hidden, memory *tensor.Tensor, saved History, inputs *tensor.Tensor) error {
	c := cell{
		reads: sequences(inputs), writes: sequences(outputs, saved.Gates, saved.Hidden, saved.Cell),
		before: func(u *unit, row, _ int, factor []byte) { copy(factor, u.of(hidden, row, 1)) },
		after: func(u *unit, row, at int, sums []byte) {
			h, c, gates, spare := u.of(hidden, row, 1), u.of(memory, row, 1), u.of(saved.Gates, at, 4), u.spare
			copy(u.of(saved.Hidden, at, 1), h)
			copy(u.of(saved.Cell, at, 1), c)
			i, f, g, o := u.gates(gates)
			u.apply(Add, gates, u.of(inputs, at, 4), sums)
			u.apply(Sigmoid, u.part(gates, 0, 2), u.part(gates, 0, 2))
			u.apply(Tanh, g, g)
			u.apply(Sigmoid, o, o)
			u.apply(Mul, spare, i, g)
			u.apply(MulAdd, c, f, c, spare)
			u.apply(Tanh, spare, c)
			u.apply(Mul, h, o, spare)
			copy(u.of(outputs, at, 1), h)
		},
	}
	if fused := s.fused(active.lstm, outputs, hidden, memory, saved, inputs); fused != nil {
		c.after, c.prefetches = fused, true
	}
	return s.run(ctx, c)
}

// LSTMGradient gives the gradient of the inputs from that of the outputs. It turns that of the last state, in hidden and
// memory, into that of the first. The inputs' may lie where the saved gates do.
func (s Scan) LSTMGradient(ctx context.Context, inputs, hidden, memory *tensor.Tensor, saved History, outputs *tensor.Tensor) error {
	c := cell{
		backward: true, reads: sequences(outputs, saved.Cell, saved.Gates), writes: sequences(inputs),
		before: func(u *unit, row, at int, factor []byte) {
			dh, dc, c := u.of(hidden, row, 1), u.of(memory, row, 1), u.of(saved.Cell, at, 1)
			squashed := u.spare
			i, f, g, o := u.gates(u.of(saved.Gates, at, 4))
			di, df, dg, do := u.gates(factor)
			u.apply(Mul, squashed, i, g)
			u.apply(MulAdd, squashed, f, c, squashed)
			u.apply(Tanh, squashed, squashed)
			u.apply(Add, dh, u.of(outputs, at, 1), dh)
			u.apply(throughSigmoid, do, dh, squashed, o)
			u.apply(throughTanh, dh, dh, o, squashed)
			u.apply(Add, dc, dc, dh)
			u.apply(throughSigmoid, di, dc, g, i)
			u.apply(throughSigmoid, df, dc, c, f)
			u.apply(throughTanh, dg, dc, i, g)
			u.apply(Mul, dc, dc, f)
			u.apply(FlushDenormals, dc, dc)
			copy(u.of(inputs, at, 4), factor)
		},
		after: func(u *unit, row, _ int, product []byte) { u.apply(FlushDenormals, u.of(hidden, row, 1), product) },
	}
	if fused := s.fused(active.lstmGradient, outputs, hidden, memory, saved, inputs); fused != nil {
		c.before, c.prefetches = fused, true
	}
	return s.run(ctx, c)
}

// GRU takes the inputs' share of the gates, and the bias of the state's. It turns the first state, in hidden, into the last.
// The fourth of the saved gates is the state's share of the third.
func (s Scan) GRU(ctx context.Context, outputs, hidden *tensor.Tensor, saved History, inputs, bias *tensor.Tensor) error {
	return s.run(ctx, cell{
		reads: sequences(inputs), writes: sequences(outputs, saved.Gates, saved.Hidden),
		before: func(u *unit, row, _ int, factor []byte) { copy(factor, u.of(hidden, row, 1)) },
		after: func(u *unit, row, at int, product []byte) {
			h, x, gates := u.of(hidden, row, 1), u.of(inputs, at, 3), u.of(saved.Gates, at, 4)
			copy(u.of(saved.Hidden, at, 1), h)
			r, z, n, recalled := u.gates(gates)
			both := u.part(product, 0, 2)
			u.apply(Add, product, product, bias.Bytes())
			u.apply(Add, both, x, both)
			u.apply(Sigmoid, u.part(gates, 0, 2), both)
			copy(recalled, u.part(product, 2, 1))
			u.apply(MulAdd, n, r, recalled, u.part(x, 2, 1))
			u.apply(Tanh, n, n)
			u.apply(Sub, h, h, n)
			u.apply(MulAdd, h, z, h, n)
			copy(u.of(outputs, at, 1), h)
		},
	})
}

// GRUGradient gives the gradients of the inputs' and of the state's shares of the gates, from that of the outputs. It
// turns that of the last state, in hidden, into that of the first.
func (s Scan) GRUGradient(ctx context.Context, inputs, shares, hidden *tensor.Tensor, saved History, outputs *tensor.Tensor) error {
	return s.run(ctx, cell{
		backward: true, reads: sequences(outputs, saved.Hidden, saved.Gates), writes: sequences(inputs, shares),
		before: func(u *unit, row, at int, factor []byte) {
			dh, spare := u.of(hidden, row, 1), u.spare
			r, z, n, recalled := u.gates(u.of(saved.Gates, at, 4))
			dr, dz, dn := u.part(factor, 0, 1), u.part(factor, 1, 1), u.part(factor, 2, 1)
			u.apply(Add, dh, u.of(outputs, at, 1), dh)
			u.apply(Sub, spare, u.of(saved.Hidden, at, 1), n)
			u.apply(throughSigmoid, dz, dh, spare, z)
			u.apply(Sub, spare, u.ones, z)
			u.apply(throughTanh, dn, dh, spare, n)
			u.apply(throughSigmoid, dr, dn, recalled, r)
			copy(u.of(inputs, at, 3), factor)
			u.apply(Mul, dn, dn, r)
			copy(u.of(shares, at, 3), factor)
			u.apply(Mul, dh, dh, z)
		},
		after: func(u *unit, row, _ int, product []byte) {
			dh := u.of(hidden, row, 1)
			u.apply(Add, dh, dh, product)
			u.apply(FlushDenormals, dh, dh)
		},
	})
}
