package train_test

import (
	"math"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

const side = 16

// square returns the matrix of a function of its rows and columns.
func square(f func(row, column int) float64) *tensor.Tensor {
	values := make([]float32, side*side)
	for i := range values {
		values[i] = float32(f(i/side, i%side))
	}
	return kit.Must(tensor.New(values, side, side))
}

var zeros = square(func(int, int) float64 { return 0 })

// powerSteps returns a function that takes a step of PowerSGD on two replicas, and gives the sum and the sum of the residuals.
func powerSteps(t *testing.T, rank int) func(first, second *tensor.Tensor) (sum, residual *tensor.Tensor) {
	d, step := kit.Parallel(t, 2), uint64(0)
	parameters := []*variable.Variable{kit.Variable(t, d, "w", zeros)}
	reducer := kit.Must(train.NewPowerSGD(t.Context(), parameters, rank))
	kit.Destroy(t, reducer.State()...)
	return func(first, second *tensor.Tensor) (sum, residual *tensor.Tensor) {
		step++
		kit.Run(t, d, func(s *ops.Scope) {
			sum = kit.Must(reducer.Reduce(s, parameters, []ops.Handle{parallel.Pack(s, first, second)})[0].Read(t.Context()))
			residual = kit.Must(sumPlainly(s, nil, []ops.Handle{reducer.State()[0].Read(s)})[0].Read(t.Context()))
		}, ops.WithSeed(1, step))
		return sum, residual
	}
}

func TestPowerSGDSendsAllOfAGradientOfItsRankOrLess(t *testing.T) {
	for _, rank := range []int{2, 4} {
		for _, scale := range []float64{1e-30, 1, 1e30} {
			a := func(row, column int) float64 { return scale * math.Sin(float64(row)) * math.Cos(float64(column)) }
			b := func(row, column int) float64 { return scale * float64(row%2*(column%3)) }
			both := square(func(row, column int) float64 { return a(row, column) + b(row, column) })
			reduce := powerSteps(t, rank)
			for _, c := range [][3]*tensor.Tensor{{zeros, zeros, zeros}, {square(b), zeros, square(b)}, {zeros, zeros, zeros}, {square(a), square(b), both}} {
				sum, _ := reduce(c[0], c[1])
				kit.Equal(t, sum, c[2], testutil.TensorsWithin(0, 1e-3*scale))
			}
		}
	}
}

func TestPowerSGDSendsLaterWhatItLeavesOut(t *testing.T) {
	// No direction overlaps another, so an iteration that had lost one would never find it again.
	diagonal := square(func(row, column int) float64 { return float64(max(0, 1-(row-column)*(row-column)) * (row + 1)) })
	reduce, sent := powerSteps(t, 2), make([]float64, side*side)
	sum, residual := reduce(diagonal, diagonal)
	for range 40 {
		for i, x := range kit.Must(tensor.Values[float32](sum)) {
			sent[i] += float64(x) / 2
		}
		sum, residual = reduce(zeros, zeros)
	}
	within := testutil.TensorsWithin(0, 1e-4)
	kit.Equal(t, square(func(row, column int) float64 { return sent[row*side+column] }), diagonal, within)
	kit.Equal(t, residual, zeros, within)
}

func TestPowerSGDGoesOnFromItsLastFactor(t *testing.T) {
	// Of two directions whose sizes are 10 and 1, a rank of 1 should send the first. The residual is cancelled at each step.
	matrix := func(second float64) *tensor.Tensor {
		return square(func(row, column int) float64 {
			return map[[2]int]float64{{0, 0}: 10, {1, 1}: second}[[2]int{row, column}]
		})
	}
	reduce := powerSteps(t, 1)
	sum, residual := reduce(matrix(1), zeros)
	for range 3 {
		left := kit.Must(tensor.Values[float32](residual))
		sum, residual = reduce(matrix(1), square(func(row, column int) float64 { return -float64(left[row*side+column]) }))
	}
	kit.Equal(t, sum, matrix(0), testutil.TensorsWithin(0, 5e-3))
}

func TestPowerSGDKeepsStateOnlyForWhatItCanHalve(t *testing.T) {
	d := kit.Parallel(t, 2)
	shaped := func(name string, option variable.Option, shape ...int) *variable.Variable {
		return kit.Variable(t, d, name, kit.Must(tensor.Zeros(tensor.Float64, shape...)), option)
	}
	filters := shaped("filters", nil, 8, 2, 2, 2)
	all := []*variable.Variable{
		filters, filters, shaped("small", nil, 8, 7), shaped("vector", nil, 999), shaped("empty", nil, 0, 0),
		shaped("frozen", variable.WithoutTraining(), 8, 8), shaped("own", variable.WithValuePerDevice(), 8, 8),
	}
	reducer := kit.Must(train.NewPowerSGD(t.Context(), all, 2))
	kit.Destroy(t, reducer.State()...)
	shapes := map[string]tensor.Shape{}
	for _, v := range reducer.State() {
		shapes[v.Name()] = v.Type().Shape()
	}
	kit.Equal(t, len(reducer.State()), 2)
	kit.Equal(t, shapes, map[string]tensor.Shape{"filters.residual": {8, 8}, "filters.factor": {8, 2}})
	kit.Run(t, d, func(s *ops.Scope) {
		sum := reducer.Reduce(s, all[:1], []ops.Handle{parallel.Vary(s, ops.FillLike(s, filters.Read(s), 1))})[0]
		kit.Equal(t, kit.Must(sum.Read(t.Context())), kit.Must(ops.FillLike(s, filters.Read(s), 2).Read(t.Context())), toRounding)
	}, ops.WithSeed(1, 1))

	_, err := train.NewPowerSGD(t.Context(), all, 0)
	kit.Error(t, err, tensor.InvalidArgument, "rank is 0")
	_, err = train.NewPowerSGD(t.Context(), []*variable.Variable{filters, nil}, 1)
	kit.Error(t, err, tensor.InvalidArgument, "variable 1 is nil")
}
