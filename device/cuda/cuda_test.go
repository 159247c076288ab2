package cuda_test

import (
	"testing"

	"github.com/lockstep/lockstep/device/cuda"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func TestProcessesDivideTheGPUsByLocalRank(t *testing.T) {
	for name, c := range map[string]struct {
		gpus, replicas int
		rank, ranks    string
		want           []string
	}{
		"alone":                    {2, 3, "", "", []string{"CUDA:0", "CUDA:0", "CUDA:1"}},
		"alone with GPUs to spare": {4, 1, "", "", []string{"CUDA:0"}},
		"a GPU each":               {2, 2, "1", "2", []string{"CUDA:1", "CUDA:1"}},
		"two GPUs each":            {4, 2, "1", "2", []string{"CUDA:1", "CUDA:3"}},
		"more processes than GPUs": {2, 1, "3", "4", []string{"CUDA:1"}},
	} {
		t.Run(name, func(t *testing.T) {
			cuda.UseStandIn(t).Set("devices", c.gpus)
			t.Setenv("OMPI_COMM_WORLD_SIZE", c.ranks)
			t.Setenv("OMPI_COMM_WORLD_LOCAL_RANK", c.rank)
			t.Setenv("OMPI_COMM_WORLD_LOCAL_SIZE", c.ranks)
			var names []string
			for _, d := range kit.Must(cuda.Devices(c.replicas)) {
				names = append(names, d.Name().Short())
				kit.OK(t, d.Close())
			}
			kit.Equal(t, names, c.want)
		})
	}
}

func TestAFailureToOpenLeavesNothingBehind(t *testing.T) {
	s := cuda.UseStandIn(t)
	s.Fail("cuMemAlloc_v2", 2)
	_, err := cuda.Devices(2)
	kit.Error(t, err, tensor.ResourceExhausted)
	kit.Equal(t, s.Leaks(), "")
}

// The stand-in computes cuBLAS's products, and no kernel.
func TestWithCuBLASAProductIsTheLibrarys(t *testing.T) {
	s := cuda.UseStandIn(t)
	d := kit.Must(cuda.New(1, cuda.WithCuBLAS(cuda.TF32)))
	kit.Run(t, d, func(s *ops.Scope) {
		kit.Is(t, ops.MatMul(s, ops.Const(s, [][]float32{{1, 2}}), ops.Const(s, [][]float32{{1, 2, 3}, {4, 5, 6}})), [][]float32{{9, 12, 15}})
	})
	kit.OK(t, d.Close())
	kit.Equal(t, len(s.Launches()), 0)
}

func TestAFaultOfAKernelNamesTheOpAndTheLine(t *testing.T) {
	standIn := cuda.UseStandIn(t)
	d := kit.Must(cuda.New(0))
	err := kit.Try(t, d, func(s *ops.Scope) {
		ops.Iota(s, 3)
		standIn.Fail("cuEventSynchronize", 700)
	})
	kit.Error(t, err, tensor.Internal, "Iota on CUDA:0", "cuda_test.go:", "CUDA_ERROR_ILLEGAL_ADDRESS")
	kit.OK(t, d.Close())
}

func TestOptionsThatCannotHoldAreRefused(t *testing.T) {
	cuda.UseStandIn(t)
	_, err := cuda.New(0, cuda.WithCuBLAS(0))
	kit.Error(t, err, tensor.InvalidArgument, "cuda.TF32")
	_, err = cuda.Devices(0)
	kit.Error(t, err, tensor.InvalidArgument, "at least 1")
}
