package file

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/onnx/internal/pb"
	"github.com/lockstep/lockstep/tensor"
)

// MaxRank is the most axes that a value may have.
const MaxRank = 32

// elementTypes lists ours by ONNX's numbers.
var elementTypes = [...]tensor.DType{
	1: tensor.Float32, 2: tensor.Uint8, 3: tensor.Int8, 4: tensor.Uint16, 5: tensor.Int16, 6: tensor.Int32, 7: tensor.Int64,
	9: tensor.Bool, 10: tensor.Float16, 11: tensor.Float64, 12: tensor.Uint32, 13: tensor.Uint64, 16: tensor.BFloat16,
}

// DType returns the element type of a number, and whether we have it.
func DType[T int | int32 | int64](number T) (tensor.DType, bool) {
	if number < 0 || int64(number) >= int64(len(elementTypes)) {
		return 0, false
	}
	return elementTypes[number], elementTypes[number] != 0
}

// Number undoes DType.
func Number(dtype tensor.DType) int32 { return int32(slices.Index(elementTypes[:], dtype)) }

// DescribeType names an element type that we do not have.
func DescribeType(number int64) string {
	switch number {
	case 8:
		return "strings"
	case 14, 15:
		return "complex numbers"
	case 17, 18, 19, 20, 24:
		return "8-bit floats"
	case 21, 22, 23, 25, 26:
		return "numbers of 2 or 4 bits"
	}
	return fmt.Sprintf("element type %d", number)
}

func shapeOf(t *pb.Tensor) tensor.Shape {
	shape := make(tensor.Shape, len(t.Dims))
	for i, length := range t.Dims {
		shape[i] = int(length)
	}
	return shape
}

// Decode returns a tensor's elements, which may share its memory.
func Decode(t *pb.Tensor) (*tensor.Tensor, error) {
	dtype, known := DType(t.GetDataType())
	if !known {
		return nil, tensor.Errorf(tensor.Unimplemented, "tensor %q holds %s, which lockstep does not have", t.GetName(), DescribeType(int64(t.GetDataType())))
	}
	shape := shapeOf(t)
	size, err := shape.Bytes(dtype)
	if err != nil || len(shape) > MaxRank || t.Segment != nil {
		return nil, invalid.Argument("tensor %q has no shape that a whole tensor can have, within %d axes; export the model again", t.GetName(), MaxRank)
	}
	data := t.RawData
	if data == nil {
		data = listed(t, dtype)
	}
	if len(data) != size {
		return nil, tensor.Errorf(tensor.DataLoss, "tensor %q is %v%v, but has %d bytes in place of %d; export the model again", t.GetName(), dtype, shape, len(data), size)
	}
	if shared, err := tensor.WrapBytes(dtype, shape, data); err == nil {
		return shared, nil
	}
	// The memory is not aligned, or a bool is neither 0 nor 1.
	own, err := tensor.Zeros(dtype, shape...)
	if err != nil {
		return nil, err
	}
	copy(own.Bytes(), data)
	if dtype == tensor.Bool {
		for i, b := range data {
			own.Bytes()[i] = min(b, 1)
		}
	}
	return own, nil
}

// listed returns the raw form of elements that are given as a list of numbers.
func listed(t *pb.Tensor, dtype tensor.DType) (data []byte) {
	switch dtype {
	case tensor.Float32:
		data, _ = binary.Append(nil, binary.LittleEndian, t.FloatData) // which takes any slice of numbers
	case tensor.Float64:
		data, _ = binary.Append(nil, binary.LittleEndian, t.DoubleData)
	case tensor.Int64:
		data = narrowed(t.Int64Data, dtype.Size())
	case tensor.Uint32, tensor.Uint64:
		data = narrowed(t.Uint64Data, dtype.Size())
	default:
		data = narrowed(t.Int32Data, dtype.Size())
	}
	return data
}

func narrowed[T int32 | int64 | uint64](numbers []T, size int) []byte {
	data := make([]byte, 0, len(numbers)*size+8)
	for _, number := range numbers {
		data = binary.LittleEndian.AppendUint64(data, uint64(number))[:len(data)+size]
	}
	return data
}

// Encode returns the message of a tensor, which shares its memory.
func Encode(name string, t *tensor.Tensor) *pb.Tensor {
	message := &pb.Tensor{Name: &name, DataType: new(Number(t.DType())), RawData: t.Bytes()}
	for _, length := range t.Shape() {
		message.Dims = append(message.Dims, int64(length))
	}
	return message
}

// Strip drops a tensor's elements from its message.
func Strip(t *pb.Tensor) {
	t.RawData, t.FloatData, t.DoubleData, t.Int32Data, t.Int64Data, t.Uint64Data = nil, nil, nil, nil, nil, nil
}
