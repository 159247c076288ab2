// Package cuda provides devices that compute on NVIDIA's GPUs, with the bits of the CPU's SIMD kernels.
//
// It needs no cgo. At run time it loads the driver's libcuda, and NVRTC to compile its kernels, which it keeps on disk. Without
// either, or without a GPU, the error is NotFound and says what to install.
//
// Its kernels have been compiled by NVRTC, and run through package opencl. Its calls have been checked against a stand-in for
// the driver. It has not run on a GPU.
package cuda

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/gpu"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
)

// An Info describes a GPU.
type Info struct {
	Name        customdevice.Name // the name of the device that New returns for it
	Model       string            // as the driver reports it
	MemoryLimit int64             // the default of WithMemoryLimit, in bytes
}

// List describes the GPUs that CUDA_VISIBLE_DEVICES makes visible, without opening any.
func List() (all []Info, _ error) {
	gpus, err := list()
	for index, properties := range gpus {
		all = append(all, Info{Name: nameOf(index), Model: properties.Model, MemoryLimit: gpu.DefaultLimit(properties)})
	}
	return all, err
}

func nameOf(index int) customdevice.Name { return customdevice.LocalName("CUDA", index) }

type settings struct {
	gpu.Settings
	cublas    bool
	precision Precision
}

// An Option configures a device.
type Option func(*settings)

// WithMemoryLimit sets the most bytes that a device may hold, in buffers and for reuse. An allocation past it is
// ResourceExhausted. The default is nine tenths of the GPU's memory.
func WithMemoryLimit(bytes int64) Option { return func(s *settings) { s.MemoryLimit = &bytes } }

// WithCuBLAS leaves products of float32 matrices to cuBLAS, including those within wide pointwise convolutions and
// Winograd's method. It sums in an order of its own. So results no longer have the CPU's bits, and may change with the GPU
// and the release of cuBLAS.
func WithCuBLAS(precision Precision) Option {
	return func(s *settings) { s.cublas, s.precision = true, precision }
}

// New returns the device CUDA:index, which must be closed. For several replicas on one GPU, list it several times.
func New(index int, options ...Option) (customdevice.Device, error) {
	s := settings{Settings: gpu.Settings{Name: nameOf(index)}}
	option.Apply(&s, options)
	if s.cublas && (s.precision < Float32 || s.precision > BFloat16) {
		return nil, invalid.Argument("%d is not a precision; use cuda.Float32, cuda.TF32 or cuda.BFloat16", s.precision)
	}
	driver, err := openDriver(index, s.precision)
	if err != nil {
		return nil, err
	}
	return gpu.New(driver, s.Settings)
}

// Devices returns a device for each of n replicas, spread over this process's GPUs. Processes that a launcher has
// started on one machine divide its GPUs by their local ranks. If this process has fewer than n GPUs, consecutive
// replicas share a device.
func Devices(n int, options ...Option) ([]customdevice.Device, error) {
	gpus, err := list()
	if err != nil {
		return nil, err
	}
	return gpu.Replicas(n, len(gpus), func(index int) (customdevice.Device, error) { return New(index, options...) })
}
