package cuda

import (
	"bytes"
	"unsafe"

	"github.com/lockstep/lockstep/internal/gpu/backend"
)

// A hardware is what libcuda tells of a GPU without a context.
type hardware struct {
	properties   backend.Properties
	device       int32
	architecture int // the compute capability, times ten
	release      int // the newest major release of CUDA that both the driver and the GPU run
}

// list describes the GPUs, of which there is at least one. It creates no context.
func list() ([]backend.Properties, error) {
	cu, err := loadCUDA()
	if err != nil {
		return nil, err
	}
	all := make([]backend.Properties, cu.gpus)
	for index := range all {
		h, err := cu.hardware(index)
		if err != nil {
			return nil, err
		}
		all[index] = h.properties
	}
	return all, nil
}

// count returns the number of GPUs, and an error if there is none.
func (cu *libcuda) count() (int, error) {
	var count int32
	if err := cu.DeviceGetCount.call(uintptr(unsafe.Pointer(&count))); err != nil {
		return 0, err
	}
	if count == 0 {
		return 0, errNoGPU()
	}
	return int(count), nil
}

func (cu *libcuda) hardware(index int) (hardware, error) {
	var device int32
	if err := cu.DeviceGet.call(uintptr(unsafe.Pointer(&device)), uintptr(index)); err != nil {
		return hardware{}, err
	}
	name := make([]byte, 256)
	if err := cu.DeviceGetName.call(uintptr(unsafe.Pointer(&name[0])), uintptr(len(name)), uintptr(device)); err != nil {
		return hardware{}, err
	}
	model, _, _ := bytes.Cut(name, []byte{0})
	var memory int64
	if err := cu.DeviceTotalMem.call(uintptr(unsafe.Pointer(&memory)), uintptr(device)); err != nil {
		return hardware{}, err
	}
	attributes := map[uintptr]int{}
	for _, attribute := range []uintptr{multiprocessorCount, capabilityMajor, capabilityMinor} {
		var value int32
		if err := cu.DeviceGetAttribute.call(uintptr(unsafe.Pointer(&value)), attribute, uintptr(device)); err != nil {
			return hardware{}, err
		}
		attributes[attribute] = int(value)
	}
	h := hardware{
		properties:   backend.Properties{Model: string(model), Memory: memory, MaxAllocation: memory, Units: attributes[multiprocessorCount]},
		device:       device,
		architecture: 10*attributes[capabilityMajor] + attributes[capabilityMinor],
		release:      min(cu.release, newestRelease),
	}
	if h.architecture < 75 { // CUDA 13 begins with Turing
		h.release = oldestRelease
	}
	return h, nil
}
