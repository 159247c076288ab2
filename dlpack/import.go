package dlpack

import (
	"cmp"
	"slices"
	"sync"
	"unsafe"

	"github.com/lockstep/lockstep/internal/foreign"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

const maxAxes = 1024

// Import takes over a struct, and returns its tensor and a function that calls its deleter, at most once. The tensor
// shares the producer's memory, so neither it nor its views may be used after that. Memory that is not row-major or not
// aligned is copied. After an error the deleter has been called.
func Import[M Managed](m *M) (t *tensor.Tensor, release func(), err error) {
	release = sync.OnceFunc(func() { Delete(m) })
	var described *dlTensor
	switch m := any(m).(type) {
	case *Versioned:
		if m != nil && m.major != majorVersion {
			err = tensor.Errorf(tensor.FailedPrecondition, "the tensor has version %d of DLPack; ask its producer for version %d", m.major, majorVersion)
		} else if m != nil {
			described = &m.tensor
		}
	case *Legacy:
		if m != nil {
			described = &m.tensor
		}
	}
	if err == nil {
		t, err = described.read()
	}
	if err != nil {
		release()
		return nil, func() {}, err
	}
	return t, release, nil
}

// ImportHandle is [Import] to the scope's device. CPU devices share the memory, and others copy it. The deleter is called
// once the step is over and no value needs the memory, on any thread: so release Python's GIL around steps.
func ImportHandle[M Managed](s *ops.Scope, m *M) ops.Handle {
	t, release, err := Import(m)
	loans := step.Attach[stepLoans]((*step.Scope)(s))
	if err != nil || loans == nil {
		release()
		return s.Fail("Import", cmp.Or(err, s.Err()))
	}
	loans.mu.Lock()
	loans.ends = append(loans.ends, memory.Lend(t, release))
	loans.mu.Unlock()
	return ops.Const(s, t)
}

// stepLoans keeps imports alive while a device may still be reading them.
type stepLoans struct {
	mu   sync.Mutex
	ends []func()
}

func (l *stepLoans) Finish(error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, end := range l.ends {
		end()
	}
}

func (d *dlTensor) layout() (dtype tensor.DType, shape tensor.Shape, err error) {
	switch {
	case d == nil:
		return 0, nil, invalid.Argument("the DLPack tensor is nil")
	case d.deviceType != cpuDevice && d.deviceType != cudaHost && d.deviceType != rocmHost:
		return 0, nil, invalid.Argument("the tensor is on a device of DLPack's type %d; have its producer copy it to the CPU", d.deviceType)
	case slices.Index(dataTypes[:], d.dtype) <= 0:
		return 0, nil, invalid.Argument("the tensor's type has code %d, %d bits and %d lanes; cast it to a bool, an integer or a float, in one lane", d.dtype.code, d.dtype.bits, d.dtype.lanes)
	case d.rank < 0 || d.rank > maxAxes || d.rank > 0 && d.shape == nil:
		return 0, nil, invalid.Argument("the tensor has %d axes; it needs from 0 to %d, and their lengths", d.rank, maxAxes)
	}
	for _, length := range unsafe.Slice(d.shape, d.rank) {
		shape = append(shape, int(length))
	}
	return tensor.DType(slices.Index(dataTypes[:], d.dtype)), shape, nil
}

func (d *dlTensor) read() (*tensor.Tensor, error) {
	dtype, shape, err := d.layout()
	if err != nil {
		return nil, err
	}
	size, err := shape.Bytes(dtype)
	if size == 0 {
		t, zerosErr := tensor.Zeros(dtype, shape...)
		return t, cmp.Or(err, zerosErr)
	}
	strides, dense := rowMajor(shape), true
	for axis := 0; d.strides != nil && axis < len(shape); axis++ {
		if given := int(unsafe.Slice(d.strides, d.rank)[axis]); shape[axis] > 1 && given != strides[axis] {
			strides[axis], dense = given, false
		}
	}
	if d.data == nil || !d.addressable(shape, strides, dtype.Size()) {
		return nil, invalid.Argument("the tensor's data, offset %d and strides %v do not lie in memory for shape %v", d.byteOffset, strides, shape)
	}
	first := unsafe.Add(d.data, d.byteOffset)
	if dense && uintptr(first)%uintptr(dtype.Size()) == 0 {
		if data := unsafe.Slice((*byte)(first), size); dtype != tensor.Bool || slices.Max(data) <= 1 {
			return tensor.WrapBytes(dtype, shape, data)
		}
	}
	t, err := tensor.Zeros(dtype, shape...)
	if err != nil {
		return nil, err
	}
	gather(t.Bytes(), first, shape, strides, dtype.Size())
	return foreign.Settle(t), nil
}

// addressable reports whether every element has an address that a process could have. Floats cannot overflow.
func (d *dlTensor) addressable(shape tensor.Shape, strides []int, size int) bool {
	lowest := float64(uintptr(d.data)) + float64(d.byteOffset)
	highest := lowest
	for axis, length := range shape {
		reach := float64(length-1) * float64(strides[axis]) * float64(size)
		lowest, highest = lowest+min(reach, 0), highest+max(reach, 0)
	}
	return lowest > 0 && highest < 1<<57
}

func gather(dst []byte, src unsafe.Pointer, shape tensor.Shape, strides []int, size int) {
	if len(shape) == 0 {
		copy(dst, unsafe.Slice((*byte)(src), size))
		return
	}
	each := len(dst) / shape[0]
	for i := range shape[0] {
		gather(dst[i*each:][:each], unsafe.Add(src, i*strides[0]*size), shape[1:], strides[1:], size)
	}
}
