package file

import (
	"strings"

	"github.com/lockstep/lockstep/onnx/internal/pb"
	"github.com/lockstep/lockstep/tensor"
)

// A Declared is what a file says of an input or an output.
type Declared struct {
	Name  string
	DType tensor.DType // 0 if it does not say
	Shape tensor.Shape // with -1 for a free axis; nil if it does not say
}

// Describe reads a declaration.
func Describe(info *pb.ValueInfo) Declared {
	t := info.GetType().GetTensor()
	d := Declared{Name: info.GetName()}
	d.DType, _ = DType(t.GetElementType())
	if t.GetShape() == nil {
		return d
	}
	d.Shape = tensor.Shape{}
	for _, dim := range t.Shape.Dims {
		length := int(dim.GetLength())
		if length < 1 { // some exporters write 0 or -1 for a free axis
			length = -1
		}
		d.Shape = append(d.Shape, length)
	}
	return d
}

// Batch returns the length of axis 0, or -1 if it is free or there is none.
func (d Declared) Batch() int {
	if len(d.Shape) == 0 {
		return -1
	}
	return d.Shape[0]
}

// Takes reports whether a value fits, with any length of axis 0.
func (d Declared) Takes(dtype tensor.DType, shape tensor.Shape) bool {
	if d.DType != 0 && d.DType != dtype || d.Shape != nil && len(d.Shape) != len(shape) {
		return false
	}
	for axis, length := range d.Shape {
		if axis > 0 && length >= 0 && length != shape[axis] {
			return false
		}
	}
	return true
}

// String gives the type and the shape, as in float32[?,3].
func (d Declared) String() string {
	if d.Shape == nil {
		return d.DType.String()
	}
	return d.DType.String() + strings.ReplaceAll(d.Shape.String(), "-1", "?")
}

// BatchAxis is the name of a free axis 0 in the files that we write.
const BatchAxis = "batch"

// Info undoes Describe. A free axis 0 is that of the batch.
func (d Declared) Info() *pb.ValueInfo {
	shape := &pb.Shape{}
	for axis, length := range d.Shape {
		dim := &pb.Dimension{}
		if length >= 0 {
			dim.Length = new(int64(length))
		} else if axis == 0 {
			dim.Name = new(BatchAxis)
		}
		shape.Dims = append(shape.Dims, dim)
	}
	return &pb.ValueInfo{Name: &d.Name, Type: &pb.Type{Tensor: &pb.TensorType{ElementType: new(Number(d.DType)), Shape: shape}}}
}
