package remote

import (
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// tooManyParts guards against a message whose decoded form is many times its size.
func tooManyParts(wire []byte, m proto.Message) bool {
	return len(wire) > 2*maxParts && countParts(wire, m.ProtoReflect().Descriptor()) > maxParts // each takes two bytes
}

// countParts counts the fields within a message. None of ours can contain itself.
func countParts(wire []byte, descriptor protoreflect.MessageDescriptor) (count int) {
	for len(wire) > 0 && count <= maxParts {
		number, kind, length := protowire.ConsumeField(wire)
		if length < 0 {
			break // decoding says why
		}
		if field := descriptor.Fields().ByNumber(number); field != nil && field.Message() != nil && kind == protowire.BytesType {
			_, _, tag := protowire.ConsumeTag(wire)
			inner, _ := protowire.ConsumeBytes(wire[tag:length])
			count += countParts(inner, field.Message())
		}
		wire, count = wire[length:], count+1
	}
	return count
}

// fits reports whether a worker takes a graph or an op as one message, with room for the rest of its batch.
func fits(m proto.Message) bool {
	if size := proto.Size(m); size < maxParts/2 || size > maxGraphBytes {
		return size < maxParts/2
	}
	wire, err := proto.Marshal(m)
	return err == nil && countParts(wire, m.ProtoReflect().Descriptor()) < maxParts/2
}
