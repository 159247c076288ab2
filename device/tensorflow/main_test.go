package tensorflow_test

import (
	"errors"
	"math"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"

	"go.uber.org/goleak"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/device/tensorflow"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// open returns some logical CPUs, which must hold no handle when the test ends.
func open(t testing.TB, count int) []customdevice.Device {
	devices, err := tensorflow.Open(tensorflow.WithCPUs(count))
	kit.Need(t, !errors.Is(err, tensor.NotFound), "libtensorflow, as LOCKSTEP_TENSORFLOW")
	kit.OK(t, err)
	t.Cleanup(func() {
		for _, d := range devices {
			kit.OK(t, d.Close())
		}
		kit.Equal(t, tensorflow.LiveHandles(), 0)
	})
	return devices[:count]
}

func TestTheDevicePassesTheSuite(t *testing.T) {
	open(t, 1)
	synctest.Test(t, func(t *testing.T) { // so that only a hang, and no busy machine, tries the suite's patience
		kit.OK(t, testutil.TestDevice(t.Context(), func() (customdevice.Device, error) { return kit.Sampled(open(t, 2)[1]), nil }))
	})
}

func TestDevicesAreNamedAfterTensorFlows(t *testing.T) {
	d := open(t, 2)[1]
	kit.Equal(t, d.Name().Short(), "TF_CPU:1")
	kit.Run(t, d, func(s *ops.Scope) {
		m := ops.Const(s, kit.M)
		kit.Is(t, ops.MatMul(s, m, m), kit.MM)
	})
	kit.Equal(t, tensorflow.LiveHandles(), 0)
}

func TestTensorFlowsStatusCodesCarryOver(t *testing.T) {
	d := open(t, 1)[0]
	kit.Error(t, kit.Try(t, d, func(s *ops.Scope) { ops.Fill(s, tensor.Float32, 0, 1<<50) }), tensor.ResourceExhausted, "TensorFlow: ", "Fill on TF_CPU:0")
	_, err := tensorflow.Open(tensorflow.WithConfig([]byte{0xff}))
	kit.Error(t, err, tensor.InvalidArgument, "TensorFlow: ")
	_, err = tensorflow.Open(tensorflow.WithPluggableDevices(filepath.Join(t.TempDir(), "none.so")))
	kit.Error(t, err, tensor.NotFound, "none.so")
}

func TestValuesWithManyAxesNeverEndTheProcess(t *testing.T) {
	d := open(t, 1)[0]
	for _, rank := range []int{6, 7, 9, 13} {
		kit.Run(t, testutil.Compare(d, cpu.New(0), 1e-6), func(s *ops.Scope) {
			shape, thin := slices.Repeat([]int{2}, rank), slices.Repeat([]int{2, 1}, rank)[:rank]
			x, y := ops.RandomNormal(s, ops.Fill(s, tensor.Float32, 0, shape...)), ops.Fill(s, tensor.Float32, 1, thin...)
			ops.SumLike(s, ops.Where(s, ops.Less(s, x, y), ops.BroadcastLike(s, y, x), ops.Add(s, x, y)), y)
			ops.Concat(s, 1, ops.Pad(s, ops.Slice(s, ops.Transpose(s, x), 1, 1, 2), 1, 1, 1), ops.Softmax(s, ops.MatMul(s, x, x)))
			ops.ArgMax(s, ops.Gather(s, x, 2, ops.Const(s, [][]int{{1, 0}})), 3)
		}, ops.WithSeed(0, 0))
	}
	many := slices.Repeat([]int{1}, 300)
	for _, body := range []func(*ops.Scope){
		func(s *ops.Scope) { ops.Const(s, kit.Must(tensor.Zeros(tensor.Float32, many...))) },
		func(s *ops.Scope) { ops.Fill(s, tensor.Float32, 0, many...) },
		func(s *ops.Scope) { ops.BroadcastTo(s, kit.Scalar(s, 1), many...) },
	} {
		kit.Refused(t, d, body, "axes")
	}
}

func TestAMissingLibrarySaysWhatToInstall(t *testing.T) {
	_, err := tensorflow.Open(tensorflow.WithLibrary(filepath.Join(t.TempDir(), "none.so")))
	kit.Error(t, err, tensor.NotFound, "conda-forge's libtensorflow", "LOCKSTEP_TENSORFLOW")
}

func TestALongSumOverAnOuterAxisStaysAccurate(t *testing.T) {
	kit.Run(t, open(t, 1)[0], func(s *ops.Scope) {
		kit.Is(t, ops.Mean(s, ops.Fill(s, tensor.Float32, 0.1, 1<<20, 3), 0), []float32{0.1, 0.1, 0.1})
	})
}

func TestTheCrossEntropyOfAnInfiniteLogitIsItsLimit(t *testing.T) {
	inf := float32(math.Inf(1))
	kit.Run(t, open(t, 1)[0], func(s *ops.Scope) {
		logits, labels := ops.Const(s, [][]float32{{inf, 1, -inf}, {inf, 1, 2}}), ops.Const(s, []int{0, 1})
		kit.Is(t, ops.CrossEntropy(s, logits, labels), []float32{0, inf})
		kit.Is(t, ops.Apply(s, "CrossEntropyGradient", nil, ops.Const(s, []float32{1, 1}), logits, labels), [][]float32{{0, 0, 0}, {1, -1, 0}})
	})
}
