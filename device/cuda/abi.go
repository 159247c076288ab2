package cuda

// A test holds each constant in this file to the one that its comment names, and each call of a function to its header.

// Results of libcuda.
const (
	outOfMemory    = 2   // CUDA_ERROR_OUT_OF_MEMORY
	stubLibrary    = 34  // CUDA_ERROR_STUB_LIBRARY
	deviceBusy     = 46  // CUDA_ERROR_DEVICE_UNAVAILABLE
	noDevice       = 100 // CUDA_ERROR_NO_DEVICE
	unsupportedPTX = 222 // CUDA_ERROR_UNSUPPORTED_PTX_VERSION
	notReady       = 600 // CUDA_ERROR_NOT_READY
	driverMismatch = 803 // CUDA_ERROR_SYSTEM_DRIVER_MISMATCH
)

// Sticky results of libcuda: once a call has returned one, later calls do too.
const (
	eccUncorrectable    = 214 // CUDA_ERROR_ECC_UNCORRECTABLE
	nvlinkUncorrectable = 220 // CUDA_ERROR_NVLINK_UNCORRECTABLE
	contained           = 226 // CUDA_ERROR_CONTAINED
	illegalAddress      = 700 // CUDA_ERROR_ILLEGAL_ADDRESS
	launchTimeout       = 702 // CUDA_ERROR_LAUNCH_TIMEOUT
	assertionFailed     = 710 // CUDA_ERROR_ASSERT
	stackError          = 714 // CUDA_ERROR_HARDWARE_STACK_ERROR
	illegalInstruction  = 715 // CUDA_ERROR_ILLEGAL_INSTRUCTION
	misalignedAddress   = 716 // CUDA_ERROR_MISALIGNED_ADDRESS
	invalidAddressSpace = 717 // CUDA_ERROR_INVALID_ADDRESS_SPACE
	invalidPC           = 718 // CUDA_ERROR_INVALID_PC
	launchFailed        = 719 // CUDA_ERROR_LAUNCH_FAILED
	tensorMemoryLeak    = 721 // CUDA_ERROR_TENSOR_MEMORY_LEAK
	mpsTerminated       = 810 // CUDA_ERROR_MPS_CLIENT_TERMINATED
	externalDevice      = 911 // CUDA_ERROR_EXTERNAL_DEVICE
)

// Arguments of libcuda.
const (
	multiprocessorCount = 16 // CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
	capabilityMajor     = 75 // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
	capabilityMinor     = 76 // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
	hostAllocPortable   = 1  // CU_MEMHOSTALLOC_PORTABLE
	streamNonBlocking   = 1  // CU_STREAM_NON_BLOCKING
	eventBlockingSync   = 1  // CU_EVENT_BLOCKING_SYNC
	eventDisableTiming  = 2  // CU_EVENT_DISABLE_TIMING
	launchEnd           = 0  // CU_LAUNCH_PARAM_END_AS_INT
	launchBuffer        = 1  // CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT
	launchBufferSize    = 2  // CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT
)

// Results of NVRTC.
const (
	nvrtcOutOfMemory     = 1 // NVRTC_ERROR_OUT_OF_MEMORY
	nvrtcBuiltinsFailure = 7 // NVRTC_ERROR_BUILTIN_OPERATION_FAILURE
)

// Results and arguments of cuBLAS.
const (
	cublasNotInitialized = 1  // CUBLAS_STATUS_NOT_INITIALIZED
	cublasAllocFailed    = 3  // CUBLAS_STATUS_ALLOC_FAILED
	notTransposed        = 0  // CUBLAS_OP_N
	transposed           = 1  // CUBLAS_OP_T
	realFloat32          = 0  // CUDA_R_32F
	computeFloat32       = 68 // CUBLAS_COMPUTE_32F
	computeBFloat16      = 75 // CUBLAS_COMPUTE_32F_FAST_16BF
	computeTF32          = 77 // CUBLAS_COMPUTE_32F_FAST_TF32
	defaultAlgorithm     = -1 // CUBLAS_GEMM_DEFAULT
)

// cudaFunctions are those of cuda.h, less the prefix cu. All of them are in every driver since that of CUDA 12.0.
type cudaFunctions struct {
	Init                    function
	DriverGetVersion        function
	GetErrorName            function
	GetErrorString          function
	DeviceGetCount          function
	DeviceGet               function
	DeviceGetName           function
	DeviceGetAttribute      function
	DeviceTotalMem          function `version:"_v2"`
	DevicePrimaryCtxRetain  function
	DevicePrimaryCtxRelease function `version:"_v2"`
	CtxPushCurrent          function `version:"_v2"`
	CtxPopCurrent           function `version:"_v2"`
	ModuleLoadData          function
	ModuleGetFunction       function
	ModuleUnload            function
	MemAlloc                function `version:"_v2"`
	MemFree                 function `version:"_v2"`
	MemHostAlloc            function
	MemFreeHost             function
	MemcpyHtoDAsync         function `version:"_v2"`
	MemcpyDtoHAsync         function `version:"_v2"`
	StreamCreate            function
	StreamQuery             function
	StreamSynchronize       function
	StreamDestroy           function `version:"_v2"`
	LaunchKernel            function
	EventCreate             function
	EventRecord             function
	EventSynchronize        function
	EventDestroy            function `version:"_v2"`
}

// nvrtcFunctions are those of nvrtc.h, less the prefix nvrtc.
type nvrtcFunctions struct {
	Version              function
	GetErrorString       function
	GetNumSupportedArchs function
	GetSupportedArchs    function
	CreateProgram        function
	CompileProgram       function
	DestroyProgram       function
	GetProgramLogSize    function
	GetProgramLog        function
	GetPTXSize           function
	GetPTX               function
	GetCUBINSize         function
	GetCUBIN             function
}

// cublasFunctions are those of cublas_api.h, less the prefix cublas.
type cublasFunctions struct {
	GetStatusName        function
	Create               function `version:"_v2"`
	Destroy              function `version:"_v2"`
	SetStream            function `version:"_v2"`
	GemmStridedBatchedEx function
}
