package opencl

import (
	"bytes"
	"fmt"
	"reflect"
	"runtime"
	"unsafe"

	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/tensor"
)

// The constants of OpenCL 1.2 that the driver uses. A test holds them to the header.
const (
	memObjectAllocationFailure = -4
	outOfResources             = -5
	outOfHostMemory            = -6
	platformNotFoundKHR        = -1001

	platformVersion = 0x0901
	platformName    = 0x0902
	contextPlatform = 0x1084

	deviceTypeCPU = 1 << 1
	deviceTypeAll = 0xffffffff

	deviceType              = 0x1000
	deviceMaxComputeUnits   = 0x1002
	deviceMaxWorkGroupSize  = 0x1004
	deviceMaxMemAllocSize   = 0x1010
	deviceSingleFPConfig    = 0x101b
	deviceGlobalMemSize     = 0x101f
	deviceLocalMemSize      = 0x1023
	deviceEndianLittle      = 0x1026
	deviceCompilerAvailable = 0x1028
	deviceName              = 0x102b
	driverVersion           = 0x102d
	deviceDoubleFPConfig    = 0x1032
	deviceHostUnifiedMemory = 0x1035

	fpDenorm                     = 1 << 0
	fpFMA                        = 1 << 5
	fpCorrectlyRoundedDivideSqrt = 1 << 7

	memReadWrite    = 1 << 0
	memAllocHostPtr = 1 << 4
	mapRead         = 1 << 0
	mapWrite        = 1 << 1

	programBinarySizes = 0x1165
	programBinaries    = 0x1166
	programBuildLog    = 0x1183
)

// A library has the address of each function, whose symbol is its field's name after "cl".
type library struct {
	GetPlatformIDs, GetPlatformInfo, GetDeviceIDs, GetDeviceInfo   uintptr
	CreateContext, ReleaseContext                                  uintptr
	CreateCommandQueue, ReleaseCommandQueue, Flush, Finish         uintptr
	CreateBuffer, ReleaseMemObject                                 uintptr
	EnqueueMapBuffer, EnqueueUnmapMemObject, EnqueueFillBuffer     uintptr
	EnqueueReadBuffer, EnqueueWriteBuffer                          uintptr
	CreateProgramWithSource, CreateProgramWithBinary, BuildProgram uintptr
	GetProgramInfo, GetProgramBuildInfo, ReleaseProgram            uintptr
	CreateKernel, SetKernelArg, EnqueueNDRangeKernel               uintptr
	ReleaseKernel                                                  uintptr
	EnqueueMarkerWithWaitList, WaitForEvents, ReleaseEvent         uintptr
}

const installDriver = "install your GPU's OpenCL driver, or PoCL to compute on the CPU (Debian's pocl-opencl-icd)"

func load() (*library, error) {
	usual := "libOpenCL.so.1"
	if runtime.GOOS == "darwin" {
		usual = "/System/Library/Frameworks/OpenCL.framework/OpenCL"
	}
	so, err := dynlib.OpenNamed("LOCKSTEP_OPENCL", usual)
	if err != nil {
		return nil, fmt.Errorf("OpenCL cannot be loaded (%w); install its loader (Debian's ocl-icd-libopencl1) or name it in LOCKSTEP_OPENCL, and %s",
			err, installDriver)
	}
	cl := &library{}
	for field, value := range reflect.ValueOf(cl).Elem().Fields() {
		value.SetUint(uint64(so.Address("cl" + field.Name)))
	}
	if err := so.Err(); err != nil {
		return nil, fmt.Errorf("%w; install OpenCL 1.2 or later", err)
	}
	return cl, nil
}

// check returns the error for what a function has returned while doing something.
func check[Result int32 | uintptr](doing string, result Result) error {
	switch code := int32(result); code {
	case 0:
		return nil
	case memObjectAllocationFailure, outOfHostMemory:
		return tensor.Errorf(tensor.ResourceExhausted, "OpenCL ran out of memory while %s (error %d); use smaller batches, or release handles", doing, code)
	default:
		return tensor.Errorf(tensor.Internal, "OpenCL failed while %s, with error %d; if the GPU's log shows a fault or a reset, open the device again", doing, code)
	}
}

// number returns a property that has at most 64 bits, or 0 if there is none.
func number(query, object uintptr, property uintptr) (value uint64) {
	dynlib.Call(query, object, property, unsafe.Sizeof(value), uintptr(unsafe.Pointer(&value)), 0)
	return value
}

// text returns a property that is a string, or "" if there is none.
func text(query, object uintptr, property uintptr) string {
	var value [1024]byte
	dynlib.Call(query, object, property, uintptr(len(value)-1), uintptr(unsafe.Pointer(&value)), 0)
	return fromC(value[:])
}

func fromC(chars []byte) string {
	before, _, _ := bytes.Cut(chars, []byte{0})
	return string(bytes.TrimSpace(before))
}
