package cuda

import (
	"fmt"
	"math"
	"unsafe"

	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/internal/gpu/backend"
	"github.com/lockstep/lockstep/tensor"
)

// A Precision says how far cuBLAS may round the factors of a float32 product. It may choose a more precise way, and always
// sums in float32.
type Precision uint8

// The precisions.
const (
	Float32  Precision = iota + 1 // factors keep their 24 significant bits
	TF32                          // they keep at least 11
	BFloat16                      // they keep at least 8
)

// ownProducts stands for our kernels, in place of cuBLAS.
const ownProducts Precision = 0

var computeTypes = [...]uintptr{Float32: computeFloat32, TF32: computeTF32, BFloat16: computeBFloat16}

// A cublas is NVIDIA's BLAS, with the precision that the user chose.
type cublas struct {
	cublasFunctions
	computeType uintptr
}

// loadCuBLAS looks for that of a release of CUDA, or of an older one.
func loadCuBLAS(release int, precision Precision) (*cublas, error) {
	remedy := fmt.Sprintf("install the cuBLAS of CUDA %d, as conda-forge's libcublas, and set LOCKSTEP_CUBLAS to the path of libcublas.so.%[1]d", release)
	so, err := dynlib.OpenNamed("LOCKSTEP_CUBLAS", toolkitPaths("libcublas", release)...)
	if err != nil {
		return nil, fmt.Errorf("cuBLAS cannot be loaded (%w); %s", err, remedy)
	}
	b := &cublas{computeType: computeTypes[precision]}
	if err := bind(so, &b.cublasFunctions, "cublas", b.explain); err != nil {
		return nil, fmt.Errorf("%w; %s", err, remedy)
	}
	return b, nil
}

// explain returns the error for a result of cuBLAS.
func (b *cublas) explain(name string, result int32) error {
	code, remedy := tensor.Internal, ""
	switch result {
	case cublasAllocFailed:
		code = tensor.ResourceExhausted
	case cublasNotInitialized:
		code, remedy = tensor.FailedPrecondition, "; check that the GPU has free memory, and that LOCKSTEP_CUBLAS names a cuBLAS that the driver and the GPU support"
	}
	return tensor.Errorf(code, "cuBLAS: %s: %s%s", name, b.GetStatusName.text(uintptr(result)), remedy)
}

// newHandle returns one that belongs to the current context, and works on the stream.
func (b *cublas) newHandle(stream uintptr) (uintptr, error) {
	defer dynlib.KeepSignals()()
	var handle uintptr
	if err := b.Create.call(uintptr(unsafe.Pointer(&handle))); err != nil {
		return 0, err
	}
	if err := b.SetStream.call(handle, stream); err != nil {
		b.Destroy.result(handle)
		return 0, err
	}
	return handle, nil
}

// A multiplier is a queue that implements [backend.Multiplier].
type multiplier struct{ *queue }

// Multiply asks for Cᵀ = Bᵀ·Aᵀ, since cuBLAS stores by columns, and so sees each of our matrices transposed.
func (q multiplier) Multiply(p backend.Product) error {
	if max(p.Rows, p.Columns, p.Depth, p.Batch, p.A.Stride, p.B.Stride, p.C.Stride) > math.MaxInt32 {
		return tensor.Errorf(tensor.InvalidArgument, "a product with cuBLAS has lengths and strides of at most %d; use smaller matrices, or do without cuBLAS", math.MaxInt32)
	}
	if p.Batch > 1 && p.C.Step == 0 {
		return tensor.Errorf(tensor.Internal, "the %d products of a batch would write one matrix at once", p.Batch)
	}
	alpha, beta := float32(1), float32(0) // with a beta of 0, C is not read
	if p.Accumulate {
		beta = 1
	}
	algorithm := int32(defaultAlgorithm)
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.context.do(func() error {
		err := q.cublas.GemmStridedBatchedEx.call(
			q.handle, operation(p.B), operation(p.A),
			uintptr(p.Columns), uintptr(p.Rows), uintptr(p.Depth),
			uintptr(unsafe.Pointer(&alpha)),
			start(p.B), realFloat32, uintptr(p.B.Stride), uintptr(p.B.Step),
			start(p.A), realFloat32, uintptr(p.A.Stride), uintptr(p.A.Step),
			uintptr(unsafe.Pointer(&beta)),
			start(p.C), realFloat32, uintptr(p.C.Stride), uintptr(p.C.Step),
			uintptr(p.Batch), q.cublas.computeType, uintptr(algorithm),
		)
		if err == nil {
			return nil
		}
		if cause := q.flush(); cause != nil { // cuBLAS does not tell a sticky error from its own
			return cause
		}
		return err
	})
}

func operation(m backend.Matrices) uintptr {
	if m.Transposed {
		return transposed
	}
	return notTransposed
}

func start(m backend.Matrices) uintptr { return uintptr(m.Memory) + uintptr(m.Offset) }
