package wire

import (
	"time"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/lockstep/lockstep/tensor"
)

// The limits that a worker holds its clients to, and that a client keeps within.
const (
	ChunkBytes      = 1 << 20 // of an upload or a download
	MaxMessageBytes = 16 << 20
	MaxFields       = 1 << 20 // of a message, at all depths
	MaxReplicas     = 1 << 16
	MaxLanes        = 1024 // of a client on a worker
	MaxGraphs       = 64   // likewise
	WindowOps       = 1000 // the calls on a lane after which the client waits for the worker

	MinTimeout = 50 * time.Millisecond
	MaxTimeout = time.Hour

	maxGraphBytes = MaxMessageBytes / 2 // a larger graph runs op by op
	maxGraphSize  = 1 << 22             // nodes times replicas
	maxAxes       = 64
)

// ErrTooManyLanes refuses a lane beyond [MaxLanes], on either side.
var ErrTooManyLanes = tensor.Errorf(tensor.ResourceExhausted,
	"a client may have %d lanes on a worker, and a step takes one for each replica there; run fewer steps at once", MaxLanes)

// TooManyFields guards against a message whose decoded form is many times its size.
func TooManyFields(encoded []byte, m proto.Message) bool {
	return len(encoded) > 2*MaxFields && countFields(encoded, m.ProtoReflect().Descriptor()) > MaxFields // each takes two bytes
}

// countFields counts the fields within a message. None of ours can contain itself.
func countFields(encoded []byte, descriptor protoreflect.MessageDescriptor) (count int) {
	for len(encoded) > 0 && count <= MaxFields {
		number, kind, length := protowire.ConsumeField(encoded)
		if length < 0 {
			break // decoding says why
		}
		if field := descriptor.Fields().ByNumber(number); field != nil && field.Message() != nil && kind == protowire.BytesType {
			_, _, tag := protowire.ConsumeTag(encoded)
			inner, _ := protowire.ConsumeBytes(encoded[tag:length])
			count += countFields(inner, field.Message())
		}
		encoded, count = encoded[length:], count+1
	}
	return count
}

// Fits reports whether a worker takes a graph or an op as one message, with room for the rest of its batch.
func Fits(m proto.Message) bool {
	size := proto.Size(m)
	if size < MaxFields/2 {
		return true
	}
	if size > maxGraphBytes {
		return false
	}
	encoded, err := proto.Marshal(m)
	return err == nil && countFields(encoded, m.ProtoReflect().Descriptor()) < MaxFields/2
}
