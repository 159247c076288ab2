// Package opencl provides devices that compute through OpenCL, with the bits of the CPU's SIMD kernels.
//
// It needs no cgo. At run time it loads libOpenCL, which compiles its kernels, and it keeps those on disk. Without the library or
// a device, the error is NotFound and says what to install. A device needs OpenCL 1.2, float64, denormal numbers, exact division,
// and 48 KiB of local memory.
//
// It has been tested with PoCL, on CPUs. It has not run on a GPU.
package opencl

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/gpu"
	"github.com/lockstep/lockstep/internal/option"
)

// An Info describes a GPU, or whatever else OpenCL computes on.
type Info struct {
	Name        customdevice.Name // the name of the device that New returns for it
	Model       string            // as the driver reports it
	MemoryLimit int64             // the default of WithMemoryLimit, in bytes
}

// List describes the usable devices of one OpenCL platform, without opening any. It takes the platform whose name
// contains LOCKSTEP_OPENCL_PLATFORM. Without that variable it prefers a platform with discrete GPUs, then one with any
// GPU, and then the first.
func List() (all []Info, _ error) {
	gpus, err := list()
	for index, properties := range gpus {
		all = append(all, Info{Name: nameOf(index), Model: properties.Model, MemoryLimit: gpu.DefaultLimit(properties)})
	}
	return all, err
}

func nameOf(index int) customdevice.Name { return customdevice.LocalName("OPENCL", index) }

type settings gpu.Settings

// An Option configures a device.
type Option func(*settings)

// WithMemoryLimit sets the most bytes that a device may hold, in buffers and for reuse. An allocation past it is
// ResourceExhausted. The default is nine tenths of the GPU's memory.
func WithMemoryLimit(bytes int64) Option { return func(s *settings) { s.MemoryLimit = &bytes } }

// New returns the device OPENCL:index, which must be closed. For several replicas on one GPU, list it several times.
func New(index int, options ...Option) (customdevice.Device, error) {
	s := settings{Name: nameOf(index)}
	option.Apply(&s, options)
	driver, err := openDriver(index)
	if err != nil {
		return nil, err
	}
	return gpu.New(driver, gpu.Settings(s))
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
