package remote

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/fnv"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/internal/foreign"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

// Decoding trusts nothing: whatever comes back without an error is sound.

func encodeType(t customdevice.Type, replicas int) *protocol.Type {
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

func decodeType(encoded *protocol.Type, replicas int) (t customdevice.Type, err error) {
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

func sizeOf(t customdevice.Type) int { return t.Shape().Len() * t.DType.Size() }

// encodeAttrs leaves out a graph, which is sent by itself.
func encodeAttrs(attrs customdevice.Attrs) map[string]*protocol.Attr {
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
			a.Kind = &protocol.Attr_Tensor{Tensor: &protocol.Tensor{Type: encodeType(customdevice.TypeOf(value), 1), Data: value.Bytes()}}
		}
		encoded[name] = a
	}
	return encoded
}

// A tensorDecoder makes the value of an attribute.
type tensorDecoder func(*protocol.Tensor) (*tensor.Tensor, error)

func decodeAttrs(encoded map[string]*protocol.Attr, tensorOf tensorDecoder) (attrs customdevice.Attrs, err error) {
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

func decodeTensor(encoded *protocol.Tensor) (*tensor.Tensor, error) {
	typ, err := decodeType(encoded.GetType(), 1)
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

// encodeGraph returns nil for a graph that is too large to send.
func encodeGraph(g *customdevice.Graph, id uint64) *protocol.Graph {
	encoded := &protocol.Graph{Id: id, Name: []byte(g.Name()), Replicas: uint32(g.Replicas()), Outputs: converted[uint64](g.Outputs())}
	for _, t := range g.Inputs() {
		encoded.Inputs = append(encoded.Inputs, encodeType(t, g.Replicas()))
	}
	for _, n := range g.Nodes() {
		encoded.Nodes = append(encoded.Nodes, &protocol.Node{Op: n.Op.Name, Attrs: encodeAttrs(n.Op.Attrs), Operands: converted[uint64](n.Operands), Line: asText(n.Line)})
	}
	if checkGraphSize(encoded) != nil || !fits(encoded) {
		return nil
	}
	return encoded
}

// graphSize counts the work and the memory of checking a graph.
func graphSize(g *protocol.Graph) int {
	size := len(g.Inputs) + len(g.Outputs)
	for _, n := range g.Nodes {
		size += 1 + len(n.GetOperands())
	}
	return size * int(g.Replicas)
}

func checkGraphSize(g *protocol.Graph) error {
	if g.GetReplicas() < 1 || g.Replicas > maxReplicas || graphSize(g) > maxGraphSize {
		return tensor.Errorf(tensor.ResourceExhausted, "a graph needs from 1 to %d replicas, and at most %d nodes and operands on all together", maxReplicas, maxGraphSize)
	}
	return nil
}

func decodeGraph(encoded *protocol.Graph, tensorOf tensorDecoder) (_ *customdevice.Graph, err error) {
	replicas := int(encoded.Replicas)
	inputs, nodes := make([]customdevice.Type, len(encoded.Inputs)), make([]customdevice.Node, len(encoded.Nodes))
	for i, t := range encoded.Inputs {
		if inputs[i], err = decodeType(t, replicas); err != nil {
			return nil, err
		}
	}
	for i, n := range encoded.Nodes {
		nodes[i] = customdevice.Node{Op: customdevice.Op{Name: n.GetOp()}, Operands: converted[customdevice.Value](n.GetOperands()), Line: n.GetLine()}
		if nodes[i].Op.Attrs, err = decodeAttrs(n.GetAttrs(), tensorOf); err != nil {
			return nil, err
		}
	}
	return customdevice.NewGraph(string(encoded.Name), replicas, inputs, nodes, converted[customdevice.Value](encoded.Outputs))
}

// asText makes a string one that a message can hold.
func asText(s string) string { return strings.ToValidUTF8(s[:min(len(s), 64<<10)], "\uFFFD") }

func encodeFailure(err error) *protocol.Failure {
	if err == nil {
		return nil
	}
	f := &protocol.Failure{Code: uint32(tensor.CodeOf(err)), Message: asText(err.Error())}
	if call, ok := errors.AsType[*customdevice.CallError](err); ok {
		f.Call, f.Line, f.Message = asText(call.Call), asText(call.Line), asText(call.Err.Error())
	}
	return f
}

func decodeFailure(f *protocol.Failure, device customdevice.Name, site *customdevice.Site) error {
	if f == nil {
		return nil
	}
	err := tensor.Errorf(tensor.Code(max(f.Code, 1)), "%s", f.Message)
	if f.Call == "" || site == nil {
		return err
	}
	return &customdevice.CallError{Call: f.Call, Device: device, Replica: site.Replica, Replicas: site.Replicas, Line: f.Line, Err: err}
}

// opHashes sums up what each op means, apart from its description.
func opHashes() map[string]uint64 {
	hashes := map[string]uint64{}
	for _, def := range customdevice.Ops() {
		bare, hash := *def, fnv.New64a()
		// Version 1 of the protocol counts these as pure. Only compilers ask, and the client compiles a trace.
		bare.Pure = def.Pure || def.JointlyPure || slices.Contains([]string{"Assert", "Barrier", "DestroyVariable"}, def.Name)
		bare.JointlyPure = false
		if bare.Doc = ""; utf8.ValidString(def.Name) && json.NewEncoder(hash).Encode(bare) == nil {
			hashes[def.Name] = hash.Sum64()
		}
	}
	return hashes
}

// checkHello is the same on both sides. An op that only one side knows runs in the client.
func checkHello(hello *protocol.Hello) error {
	if hello.GetVersion() != protocolVersion {
		return tensor.Errorf(tensor.FailedPrecondition, "the two sides speak protocol versions %d and %d; run one version of lockstep on both", protocolVersion, hello.GetVersion())
	}
	if binary.NativeEndian.Uint16([]byte{1, 0}) != 1 {
		return tensor.Errorf(tensor.Unimplemented, "remote devices need a little-endian machine")
	}
	for name, hash := range opHashes() {
		if other, known := hello.Ops[name]; known && other != hash {
			return tensor.Errorf(tensor.FailedPrecondition, "the two sides define op %q differently; build both from the same source", name)
		}
	}
	return nil
}
