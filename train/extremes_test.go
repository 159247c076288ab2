package train_test

import (
	"bytes"
	"math"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/train"
	"github.com/lockstep/lockstep/variable"
)

func TestOptimizersAgreeWithPyTorchOnTinyAndHugeGradients(t *testing.T) {
	file := kit.Must(os.ReadFile("testdata/extremes.safetensors")) // from bench/fixtures.py
	expected := kit.Must(dataset.ReadSafetensors(bytes.NewReader(file)))
	gradients := expected["gradients"]
	delete(expected, "gradients")
	for name, want := range expected {
		t.Run(name, func(t *testing.T) {
			d := kit.CPU(t, 0)
			w := []*variable.Variable{kit.Variable(t, d, "w", make([]float32, want.Len()))}
			var optimizer train.Optimizer
			switch kind, epsilon, _ := strings.Cut(name, " "); kind {
			case "momentum":
				optimizer = kit.Must(train.NewSGD(t.Context(), w, train.WithMomentum(0.9)))
			case "nesterov":
				optimizer = kit.Must(train.NewSGD(t.Context(), w, train.WithMomentum(0.9), train.WithNesterov()))
			case "adam":
				optimizer = kit.Must(train.NewAdam(t.Context(), w, train.WithEpsilon(kit.Must(strconv.ParseFloat(epsilon, 64)))))
			case "adamw":
				optimizer = kit.Must(train.NewAdamW(t.Context(), w, train.WithEpsilon(kit.Must(strconv.ParseFloat(epsilon, 64)))))
			}
			kit.Destroy(t, optimizer.State()...)
			for step := range gradients.Shape()[0] {
				kit.Run(t, d, func(s *ops.Scope) {
					g := ops.Reshape(s, ops.Slice(s, ops.Const(s, gradients), 0, step, step+1), -1)
					optimizer.Update(s, []ops.Handle{g}, ops.Const(s, 0.1))
				})
			}
			kit.Equal(t, kit.Must(ops.Eval(t.Context(), d, w[0].Read)), want, testutil.TensorsWithin(1e-5, 0))
		})
	}
}

func TestAStepUsesTheVelocityBeforeItIsFlushed(t *testing.T) {
	d := kit.CPU(t, 0)
	w := kit.Variable(t, d, "w", float32(0))
	optimizer := sgd(t, 0.9, w)
	kit.Run(t, d, func(s *ops.Scope) {
		optimizer.Update(s, []ops.Handle{kit.Scalar(s, 0x1p-130)}, ops.Const(s, 0x1p127))
		kit.Is(t, w.Read(s), float32(-0.125))
	})
}

func checkClipping[T float32 | float64](t *testing.T, gradient []T, limit, wantNorm float64, want []T) {
	t.Helper()
	near := testutil.TensorsWithin(1e-6, 0)
	kit.Run(t, kit.Parallel(t, 3), func(s *ops.Scope) {
		whole := ops.Const(s, gradient)
		for _, parts := range [][]ops.Handle{
			{whole}, {ops.Slice(s, whole, 0, 0, 1), ops.Slice(s, whole, 0, 1, ops.End)}, {parallel.Shard(s, gradient)},
		} {
			clipped, norm := train.ClipNorm(s, parts, limit)
			joined := ops.Concat(s, 0, clipped...)
			if joined.Type().Ragged() {
				joined = parallel.AllGather(s, joined)
			}
			kit.Equal(t, kit.Must(norm.Read(t.Context())), tensor.Scalar(wantNorm), near)
			kit.Equal(t, kit.Must(joined.Read(t.Context())), kit.Must(tensor.New(want)), near)
		}
	})
}

func TestClipNormNeedsNoSquareToBeInRange(t *testing.T) {
	inf, nan := float32(math.Inf(1)), float32(math.NaN())
	checkClipping(t, []float32{3e19, 4e19}, 1, 5e19, []float32{0.6, 0.8})
	checkClipping(t, []float32{2.4e38, -3.2e38}, 1e-5, 4e38, []float32{6e-6, -8e-6})
	checkClipping(t, []float32{3e-30, 4e-30}, 1, 5e-30, []float32{3e-30, 4e-30})
	checkClipping(t, []float32{0x3p-149, 0x4p-149}, 1, 0x5p-149, []float32{0x3p-149, 0x4p-149})
	checkClipping(t, []float32{1e30, 1e-30}, math.Inf(1), 1e30, []float32{1e30, 1e-30})
	checkClipping(t, []float64{3e300, 4e300}, 1, 5e300, []float64{0.6, 0.8})
	checkClipping(t, []float64{3e-300, 4e-300}, 1, 5e-300, []float64{3e-300, 4e-300})
	checkClipping(t, []float32{0, 0}, 1, 0, []float32{0, 0})
	checkClipping(t, []float32{inf, 1}, 1, math.Inf(1), []float32{nan, 0})
	checkClipping(t, []float32{nan, 1}, 1, math.NaN(), []float32{nan, nan})
}
