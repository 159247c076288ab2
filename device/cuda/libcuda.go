package cuda

import (
	"fmt"
	"unsafe"

	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/tensor"
)

// The major releases of CUDA whose libraries we load.
const (
	oldestRelease = 12
	newestRelease = 13
)

const installDriver = "install NVIDIA's driver, version 525 or later, or set LOCKSTEP_CUDA to the path of its libcuda.so.1"

// A libcuda is the library of NVIDIA's driver, initialized. It is never unloaded.
type libcuda struct {
	cudaFunctions
	release int // the newest major release of CUDA that it runs
	gpus    int // at least one
}

func loadCUDA() (*libcuda, error) {
	defer dynlib.KeepSignals()()
	so, err := dynlib.OpenNamed("LOCKSTEP_CUDA", "libcuda.so.1")
	if err != nil {
		return nil, fmt.Errorf("CUDA's driver library cannot be loaded (%w); %s", err, installDriver)
	}
	cu := &libcuda{}
	if err := bind(so, &cu.cudaFunctions, "cu", cu.explain); err != nil {
		return nil, tensor.Errorf(tensor.NotFound, "%s; %s", err.Error(), installDriver)
	}
	var version int32
	if err := cu.DriverGetVersion.call(uintptr(unsafe.Pointer(&version))); err != nil {
		return nil, err
	}
	cu.release = int(version / 1000)
	if cu.release < oldestRelease {
		return nil, tensor.Errorf(tensor.NotFound, "NVIDIA's driver is for CUDA %d.%d, which is too old; %s", cu.release, version%1000/10, installDriver)
	}
	err = cu.Init.call(0)
	if tensor.CodeOf(err) == tensor.Internal {
		return nil, tensor.Errorf(tensor.Unavailable, "%s; check that nvidia-smi works", err.Error())
	}
	if err != nil {
		return nil, err
	}
	cu.gpus, err = cu.count()
	if err != nil {
		return nil, err
	}
	return cu, nil
}

// explain returns the error for a result of libcuda.
func (cu *libcuda) explain(name string, result int32) error {
	code, remedy := tensor.Internal, ""
	switch result {
	case stubLibrary:
		return tensor.Errorf(tensor.NotFound, "libcuda is the toolkit's stub, which is only for linking; %s", installDriver)
	case noDevice:
		return errNoGPU()
	case outOfMemory:
		code = tensor.ResourceExhausted
	case deviceBusy:
		code, remedy = tensor.Unavailable, "; end the process that has the GPU to itself, or choose another GPU"
	case driverMismatch:
		code, remedy = tensor.FailedPrecondition, "; libcuda and the kernel's module must be of one version, so reboot if the driver was updated"
	case unsupportedPTX:
		code, remedy = tensor.FailedPrecondition, "; update NVIDIA's driver, or set LOCKSTEP_NVRTC to an NVRTC that is no newer than it"
	case eccUncorrectable, nvlinkUncorrectable, contained, illegalAddress, launchTimeout, assertionFailed, stackError, illegalInstruction,
		misalignedAddress, invalidAddressSpace, invalidPC, launchFailed, tensorMemoryLeak, mpsTerminated, externalDevice:
		remedy = "; the cause may be earlier work, and the process must start again before it can use this GPU"
	}
	return tensor.Errorf(code, "CUDA: %s: %s%s", name, cu.describe(result), remedy)
}

func (cu *libcuda) describe(result int32) string {
	var name, text uintptr
	cu.GetErrorName.result(uintptr(result), uintptr(unsafe.Pointer(&name)))
	cu.GetErrorString.result(uintptr(result), uintptr(unsafe.Pointer(&text)))
	if name == 0 {
		return fmt.Sprintf("error %d", result)
	}
	return fmt.Sprintf("%s (%s)", dynlib.String(text), dynlib.String(name))
}

func errNoGPU() error {
	return tensor.Errorf(tensor.NotFound, "CUDA finds no GPU; install an NVIDIA GPU, and check that nvidia-smi lists it and that CUDA_VISIBLE_DEVICES does not hide it")
}
