package wire

import (
	"fmt"
	"strings"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/internal/foreign"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

// EncodeType gives a ragged type a shape for each replica.
func EncodeType(t customdevice.Type, replicas int) *protocol.Type {
	encoded := &protocol.Type{Dtype: t.DType.String(), PerDevice: t.Kind == customdevice.PerDevice}
	if !t.Ragged() {
		replicas = 1
	}
	for replica := range replicas {
		encoded.Shapes = append(encoded.Shapes, &protocol.Shape{Lengths: converted[int64](t.ShapeOn(replica))})
	}
	return encoded
}

func converted[To, From ~int | ~int64 | ~uint64 | ~uint32](values []From) []To {
	result := make([]To, len(values))
	for i, value := range values {
		result[i] = To(value)
	}
	return result
}

// DecodeType checks the element type and each shape.
func DecodeType(encoded *protocol.Type, replicas int) (t customdevice.Type, err error) {
	var dtype tensor.DType
	if err := dtype.UnmarshalText([]byte(encoded.GetDtype())); err != nil {
		return t, err
	}
	if count := len(encoded.Shapes); count != 1 && (count != replicas || !encoded.PerDevice) {
		return t, invalid.Argument("a type has %d shapes for %d replicas", count, replicas)
	}
	var shapes []tensor.Shape
	for _, s := range encoded.Shapes {
		shape := tensor.Shape(converted[int](s.GetLengths()))
		if len(shape) > maxAxes {
			return t, tensor.Errorf(tensor.ResourceExhausted, "a shape has %d axes, and a worker takes %d", len(shape), maxAxes)
		}
		if _, err := shape.Bytes(dtype); err != nil {
			return t, err
		}
		shapes = append(shapes, shape)
	}
	if encoded.PerDevice {
		return customdevice.PerDeviceType(dtype, shapes), nil
	}
	return customdevice.NewType(dtype, shapes[0]), nil
}

// SizeOf returns the bytes of a value on one replica.
func SizeOf(t customdevice.Type) int { return t.Shape().Len() * t.DType.Size() }

// EncodeAttrs leaves out a graph, which is sent by itself.
func EncodeAttrs(attrs customdevice.Attrs) map[string]*protocol.Attr {
	encoded := make(map[string]*protocol.Attr, len(attrs))
	for name, value := range attrs {
		a := &protocol.Attr{}
		switch value := value.(type) {
		case bool:
			a.Kind = &protocol.Attr_Flag{Flag: value}
		case int:
			a.Kind = &protocol.Attr_Integer{Integer: int64(value)}
		case float64:
			a.Kind = &protocol.Attr_Number{Number: value}
		case string:
			a.Kind = &protocol.Attr_Text{Text: []byte(value)}
		case []int:
			a.Kind = &protocol.Attr_Integers{Integers: &protocol.Shape{Lengths: converted[int64](value)}}
		case tensor.DType:
			a.Kind = &protocol.Attr_Dtype{Dtype: value.String()}
		case *tensor.Tensor:
			a.Kind = &protocol.Attr_Tensor{Tensor: &protocol.Tensor{Type: EncodeType(customdevice.TypeOf(value), 1), Data: value.Bytes()}}
		}
		encoded[name] = a
	}
	return encoded
}

// A TensorDecoder makes the value of an attribute.
type TensorDecoder func(*protocol.Tensor) (*tensor.Tensor, error)

// DecodeAttrs refuses a graph, which only a call can have.
func DecodeAttrs(encoded map[string]*protocol.Attr, tensorOf TensorDecoder) (attrs customdevice.Attrs, err error) {
	attrs = make(customdevice.Attrs, len(encoded))
	for name, a := range encoded {
		switch a := a.GetKind().(type) {
		case *protocol.Attr_Flag:
			attrs[name] = a.Flag
		case *protocol.Attr_Integer:
			attrs[name] = int(a.Integer)
		case *protocol.Attr_Number:
			attrs[name] = a.Number
		case *protocol.Attr_Text:
			attrs[name] = string(a.Text)
		case *protocol.Attr_Integers:
			attrs[name] = converted[int](a.Integers.GetLengths())
		case *protocol.Attr_Dtype:
			var dtype tensor.DType
			err = dtype.UnmarshalText([]byte(a.Dtype))
			attrs[name] = dtype
		case *protocol.Attr_Tensor:
			attrs[name], err = tensorOf(a.Tensor)
		default:
			err = invalid.Argument("it is of no kind that this op can have")
		}
		if err != nil {
			return nil, fmt.Errorf("attribute %.100q: %w", name, err)
		}
	}
	return attrs, nil
}

// DecodeTensor copies the data into aligned memory.
func DecodeTensor(encoded *protocol.Tensor) (*tensor.Tensor, error) {
	typ, err := DecodeType(encoded.GetType(), 1)
	if err != nil {
		return nil, err
	}
	aligned, err := memory.TryNew(len(encoded.Data))
	if err != nil {
		return nil, tensor.Errorf(tensor.ResourceExhausted, "%w", err)
	}
	copy(aligned, encoded.Data)
	t, err := tensor.WrapBytes(typ.DType, typ.Shape(), aligned)
	return foreign.Settle(t), err
}

// Text makes a string one that a message can hold.
func Text(s string) string { return strings.ToValidUTF8(s[:min(len(s), 64<<10)], "\uFFFD") }
