package opencl

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"unsafe"

	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/internal/gpu/backend"
	"github.com/lockstep/lockstep/tensor"
)

// A hardware is one of OpenCL's devices.
type hardware struct {
	platform, device uintptr
	merit            merit
}

// A merit ranks kinds of hardware.
type merit int

const (
	processor merit = iota
	integrated
	discrete
)

// list describes the devices. There is at least one, or else an error.
func list() (all []backend.Properties, _ error) {
	cl, found, err := find()
	for _, h := range found {
		all = append(all, cl.properties(h))
	}
	return all, err
}

// find returns the best devices that can run our kernels. They are of one platform, since two may offer the same GPU.
func find() (cl *library, best []hardware, err error) {
	defer dynlib.KeepSignals()()
	cl, err = load()
	if err != nil {
		return nil, nil, err
	}
	platforms, err := cl.platforms()
	if err != nil {
		return nil, nil, err
	}
	var refused []string
	for _, platform := range platforms {
		var usable []hardware
		usable, refused = cl.usable(platform, refused)
		if len(usable) > 0 && (best == nil || usable[0].merit > best[0].merit) {
			best = usable
		}
	}
	if best == nil {
		return nil, nil, tensor.Errorf(tensor.NotFound, "OpenCL has no device that lockstep can use%s; %s", strings.Join(refused, ""), installDriver)
	}
	return cl, best, nil
}

const maxListed = 64

func (cl *library) platforms() ([]uintptr, error) {
	var platforms [maxListed]uintptr
	var count uint32
	result := dynlib.Call(cl.GetPlatformIDs, maxListed, uintptr(unsafe.Pointer(&platforms)), uintptr(unsafe.Pointer(&count)))
	if int32(result) == platformNotFoundKHR {
		return nil, nil
	}
	return platforms[:min(count, maxListed)], check("listing its platforms", result)
}

// usable returns the best kind of a platform's devices, and adds to the reasons for which others are refused.
func (cl *library) usable(platform uintptr, refused []string) (usable []hardware, _ []string) {
	name, wanted := text(cl.GetPlatformInfo, platform, platformName), os.Getenv("LOCKSTEP_OPENCL_PLATFORM")
	if !strings.Contains(strings.ToLower(name), strings.ToLower(wanted)) {
		return nil, append(refused, fmt.Sprintf("; the name %q does not contain LOCKSTEP_OPENCL_PLATFORM, %q", name, wanted))
	}
	var devices [maxListed]uintptr
	var count uint32
	result := dynlib.Call(cl.GetDeviceIDs, platform, deviceTypeAll, maxListed, uintptr(unsafe.Pointer(&devices)), uintptr(unsafe.Pointer(&count)))
	if int32(result) != 0 { // one broken platform must not hide the others
		return nil, append(refused, fmt.Sprintf("; %s lists none (error %d)", name, int32(result)))
	}
	best := processor
	for _, device := range devices[:min(count, maxListed)] {
		h := hardware{platform, device, cl.meritOf(device)}
		if lacks := cl.lacks(device); lacks != "" {
			refused = append(refused, fmt.Sprintf("; %s lacks %s", cl.properties(h).Model, lacks))
			continue
		}
		usable, best = append(usable, h), max(best, h.merit)
	}
	return slices.DeleteFunc(usable, func(h hardware) bool { return h.merit < best }), refused
}

func (cl *library) meritOf(device uintptr) merit {
	switch {
	case number(cl.GetDeviceInfo, device, deviceType)&deviceTypeCPU != 0:
		return processor
	case number(cl.GetDeviceInfo, device, deviceHostUnifiedMemory) != 0:
		return integrated
	}
	return discrete
}

// lacks names what keeps a device from giving the CPU's bits, or returns "".
func (cl *library) lacks(device uintptr) string {
	property := func(name uintptr) uint64 { return number(cl.GetDeviceInfo, device, name) }
	single := property(deviceSingleFPConfig)
	switch {
	case property(deviceCompilerAvailable) == 0:
		return "a compiler"
	case property(deviceEndianLittle) == 0:
		return "the host's byte order"
	case property(deviceDoubleFPConfig) == 0:
		return "float64"
	case single&fpDenorm == 0:
		return "denormal float32 numbers"
	case single&fpFMA == 0:
		return "a fused multiply-add"
	case single&fpCorrectlyRoundedDivideSqrt == 0:
		return "division that is correctly rounded"
	case property(deviceLocalMemSize) < backend.LocalMemory:
		return fmt.Sprintf("%d KiB of local memory", backend.LocalMemory>>10)
	case property(deviceMaxWorkGroupSize) < backend.MaxThreads:
		return fmt.Sprintf("groups of %d threads", backend.MaxThreads)
	}
	return ""
}

func (cl *library) properties(h hardware) backend.Properties {
	return backend.Properties{
		Model:         text(cl.GetDeviceInfo, h.device, deviceName),
		Memory:        int64(number(cl.GetDeviceInfo, h.device, deviceGlobalMemSize)),
		MaxAllocation: int64(number(cl.GetDeviceInfo, h.device, deviceMaxMemAllocSize)),
		Units:         int(number(cl.GetDeviceInfo, h.device, deviceMaxComputeUnits)),
	}
}
