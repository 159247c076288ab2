package collective

import (
	"context"
	"unsafe"

	"github.com/lockstep/lockstep/tensor"
)

// A CallOption adjusts one collective call.
type CallOption struct{ label string }

// Label names a call. Members must agree on it, so that two calls that look alike are never mixed up.
func Label(name string) CallOption { return CallOption{label: name} }

// AllReduce combines every member's src, element by element, and gives each member the result in dst.
// dst has the length of src, and may be src itself.
func AllReduce[T tensor.Element](ctx context.Context, c *Comm, dst, src []T, reduction Reduction, options ...CallOption) error {
	return c.do(ctx, request{kind: allReduce, reduction: reduction}, options, bufferOf(dst, src))
}

// AllReduceTensors is [AllReduce] for several tensors at once, at the cost of one call. It overwrites the tensors
// of dst, which have the types and shapes of those in src. Members must agree on the shapes too.
func AllReduceTensors(ctx context.Context, c *Comm, dst, src []*tensor.Tensor, reduction Reduction, options ...CallOption) error {
	r := request{kind: allReduce, reduction: reduction}
	if len(dst) != len(src) {
		r.refusal = invalid("there are %d outputs for %d inputs; give one for each", len(dst), len(src))
		return c.do(ctx, r, options)
	}
	buffers := make([]buffer, len(src))
	for i, t := range src {
		buffers[i] = buffer{dtype: t.DType(), shape: append(tensor.Shape{}, t.Shape()...), dst: dst[i].Bytes(), src: t.Bytes()}
		if dst[i].DType() != t.DType() || !dst[i].Shape().Equal(buffers[i].shape) {
			r.refusal = invalid("output %d is %v%v, but its input is %v; they must be alike", i, dst[i].DType(), dst[i].Shape(), buffers[i])
		}
	}
	return c.do(ctx, r, options, buffers...)
}

// Broadcast copies root's values into those of every other member.
func Broadcast[T tensor.Element](ctx context.Context, c *Comm, values []T, root int, options ...CallOption) error {
	return c.do(ctx, request{kind: broadcast, root: root}, options, bufferOf(values, values))
}

// AllGather gives each member every member's src, one after another in order of rank. The parts may differ in
// length. The result reuses the memory of dst, which may be nil, if that has the capacity.
func AllGather[T tensor.Element](ctx context.Context, c *Comm, dst, src []T, options ...CallOption) ([]T, error) {
	if err := c.do(ctx, request{kind: allGather}, options, bufferOf(dst[:cap(dst)], src)); err != nil {
		return nil, err
	}
	return elementsOf[T](c.takeResult()), nil
}

func bufferOf[T tensor.Element](dst, src []T) buffer {
	return buffer{dtype: tensor.DTypeOf[T](), dst: bytesOf(dst), src: bytesOf(src)}
}

func bytesOf[T tensor.Element](values []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*int(unsafe.Sizeof(values[0])))
}

func elementsOf[T tensor.Element](data []byte) []T {
	size := tensor.DTypeOf[T]().Size()
	if cap(data) == 0 {
		return []T{}
	}
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(data))), cap(data)/size)[:len(data)/size]
}

// newBytes returns memory that is aligned for every element type.
func newBytes(size int) []byte { return bytesOf(make([]uint64, (size+7)/8))[:size:size] }
