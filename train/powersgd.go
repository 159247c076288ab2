package train

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// NewPowerSGD returns a [Reducer] that sends each gradient matrix as two factors of the given rank, as in Vogels, Karimireddy
// and Jaggi's PowerSGD (2019). Each replica keeps what the factors miss of its own gradient, and adds that to its next.
//
// It compresses those of the variables that are trainable and mirrored, if that at least halves them. A tensor counts as a
// matrix with a row for each index of its first axis. All other gradients are summed plainly. Each replica's state is as large
// as the matrices, so leave out sparse tables.
func NewPowerSGD(ctx context.Context, variables []*variable.Variable, rank int) (Reducer, error) {
	if rank < 1 {
		return nil, tensor.Errorf(tensor.InvalidArgument, "PowerSGD's rank is %d; it must be 1 or more", rank)
	}
	if i := slices.Index(variables, nil); i >= 0 {
		return nil, tensor.Errorf(tensor.InvalidArgument, "variable %d is nil; give those that nn.Build returned", i)
	}
	r := &powerSGD{matrices: map[*variable.Variable]lowRank{}}
	for _, v := range variables {
		if err := r.add(ctx, v, rank); err != nil {
			for _, made := range r.state {
				made.Destroy(ctx)
			}
			return nil, err
		}
	}
	return r, nil
}

type powerSGD struct {
	matrices map[*variable.Variable]lowRank // by parameter
	state    []*variable.Variable
}

// A lowRank is the state for one matrix M, whose sum is sent as PQᵀ.
type lowRank struct {
	residual *variable.Variable // per-device: what has not been sent yet
	factor   *variable.Variable // the last step's Q, from which the power iteration goes on
}

// add makes the state for a variable, if that is worth compressing.
func (r *powerSGD) add(ctx context.Context, v *variable.Variable, rank int) error {
	t := v.Type()
	_, known := r.matrices[v]
	if known || !v.Trainable() || t.Kind != customdevice.Mirrored || len(t.Shape()) < 2 {
		return nil
	}
	rows, columns := t.Shape()[0], t.Shape()[1:].Len()
	if rows*columns == 0 || rank > rows*columns/(rows+columns)/2 {
		return nil
	}
	residual, err := r.zeros(ctx, v, ".residual", tensor.Shape{rows, columns}, variable.WithValuePerDevice())
	if err != nil {
		return err
	}
	factor, err := r.zeros(ctx, v, ".factor", tensor.Shape{columns, rank}, nil)
	r.matrices[v] = lowRank{residual, factor}
	return err
}

func (r *powerSGD) zeros(ctx context.Context, owner *variable.Variable, suffix string, shape tensor.Shape, kind variable.Option) (*variable.Variable, error) {
	zeros, err := tensor.Zeros(owner.Type().DType, shape...)
	if err != nil {
		return nil, err
	}
	v, err := variable.New(ctx, owner.Device(), owner.Name()+suffix, zeros, variable.WithoutTraining(), kind)
	if err == nil {
		r.state = append(r.state, v)
	}
	return v, err
}

func (r *powerSGD) State() []*variable.Variable { return r.state }

func (r *powerSGD) Reduce(s *ops.Scope, parameters []*variable.Variable, gradients []ops.Handle) []ops.Handle {
	// The first all-reduce has P = MQ for each matrix, and the other gradients as they are.
	var places []int
	var matrices []ops.Handle
	for i, parameter := range parameters {
		if state, ok := r.matrices[parameter]; ok {
			residual := state.residual.Read(s)
			m := ops.Add(s, ops.ReshapeLike(s, gradients[i], residual), residual)
			gradients[i] = ops.MatMul(s, m, perturbed(s, state.factor.Read(s)))
			places = append(places, i)
			matrices = append(matrices, m)
		}
	}
	sums := parallel.AllReduceAll(s, gradients, collective.Sum)

	// The second has Q = MᵀP, for an orthonormal P.
	ps, qs := make([]ops.Handle, len(places)), make([]ops.Handle, len(places))
	for j, i := range places {
		ps[j] = orthonormalized(s, sums[i])
		qs[j] = ops.MatMul(s, matrices[j], ps[j], ops.TransposeA)
		sent := ops.MatMul(s, ps[j], qs[j], ops.TransposeB)
		r.matrices[parameters[i]].residual.Assign(s, ops.Sub(s, matrices[j], sent))
	}
	for j, q := range parallel.AllReduceAll(s, qs, collective.Sum) {
		parameter := parameters[places[j]]
		r.matrices[parameter].factor.Assign(s, q)
		sums[places[j]] = ops.Reshape(s, ops.MatMul(s, ps[j], q, ops.TransposeB), parameter.Type().Shape()...)
	}
	return sums
}

// perturbed adds a little noise, from the job's seed, to columns of size 1. That starts the iteration from a Q of zeros, and lets
// it find a direction in which the gradient has so far been exactly 0.
func perturbed(s *ops.Scope, q ops.Handle) ops.Handle {
	return ops.Add(s, rescaled(s, q), ops.Scale(s, ops.RandomNormal(s, q), 0x1p-10))
}

// rescaled divides each column by its largest magnitude, so that its products stay in range. One of zeros stays as it is.
func rescaled(s *ops.Scope, x ops.Handle) ops.Handle {
	largest := ops.Max(s, ops.Abs(s, x), 0)
	isZero := ops.Equal(s, largest, ops.Scalar(s, x, 0))
	return ops.Div(s, x, ops.Where(s, isZero, ops.Scalar(s, x, 1), largest))
}

// orthonormalized is the modified Gram-Schmidt process, in float64. A column that the earlier ones span becomes zeros, since
// what rounding leaves of it is not orthogonal to them.
func orthonormalized(s *ops.Scope, p ops.Handle) ops.Handle {
	rest := rescaled(s, ops.Cast(s, p, tensor.Float64))
	least, zero := ops.Scalar(s, rest, 1e-6), ops.Scalar(s, rest, 0)
	var columns []ops.Handle
	for j := range p.Dim(1) {
		column := ops.Slice(s, rest, 1, j, j+1)
		norm := ops.Sqrt(s, ops.Sum(s, ops.Mul(s, column, column)))
		column = ops.Where(s, ops.Less(s, norm, least), zero, ops.Div(s, column, ops.Maximum(s, norm, least)))
		rest = ops.Sub(s, rest, ops.Mul(s, column, ops.MatMul(s, column, rest, ops.TransposeA)))
		columns = append(columns, column)
	}
	return ops.Cast(s, ops.Concat(s, 1, columns...), p.DType())
}
