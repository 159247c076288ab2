package remote

import (
	"bytes"
	"encoding/binary"
	"io"
	"slices"
	"sync"

	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
)

// framing is gRPC's codec for protocol buffers, without its copies of a letter's data. A large letter goes with its
// data as the first field, which is an order that any reader takes.
type framing struct{}

var dataTag = protowire.AppendTag(nil, 4, protowire.BytesType)

func (framing) Name() string { return "proto" }

// Marshal takes over the data of a letter.
func (framing) Marshal(v any) (mem.BufferSlice, error) {
	var parts mem.BufferSlice
	if l, ok := v.(*protocol.Letter); ok && cap(l.Data) == collective.MaxMessage {
		parts = append(parts, mem.SliceBuffer(protowire.AppendVarint(slices.Clip(dataTag), uint64(len(l.Data)))), mem.NewBuffer(new(l.Data), envelopes))
		l.Data = nil
	}
	rest, err := proto.Marshal(v.(proto.Message))
	return append(parts, mem.SliceBuffer(rest)), err
}

func (framing) Unmarshal(data mem.BufferSlice, v any) error {
	l, ok := v.(*protocol.Letter)
	head := make([]byte, len(dataTag)+binary.MaxVarintLen32)
	length, isData := bytes.CutPrefix(head[:data.CopyTo(head)], dataTag)
	size, digits := protowire.ConsumeVarint(length)
	if !ok || !isData || digits < 0 || size > collective.MaxMessage || int(size) > data.Len()-len(dataTag)-digits {
		wire, m := data.Materialize(), v.(proto.Message)
		if requests, ok := m.(*protocol.Requests); ok && tooManyParts(wire, m) {
			requests.All = []*protocol.Request{unread} // gRPC would report an error from here as Internal
			return nil
		}
		return proto.Unmarshal(wire, m)
	}
	r := data.Reader()
	defer r.Close() //nolint:errcheck // it only frees
	l.Data = *envelopes.Get(int(size))
	rest := make([]byte, data.Len()-len(dataTag)-digits-len(l.Data))
	for _, part := range [][]byte{head[:len(dataTag)+digits], l.Data, rest} {
		if _, err := io.ReadFull(r, part); err != nil {
			return err
		}
	}
	return proto.UnmarshalOptions{Merge: true}.Unmarshal(rest, l)
}

// unread stands for the requests of a message that has too many parts.
var unread = &protocol.Request{}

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

// envelopes reuses the memory of large letters, which is not cleared.
var envelopes = &envelopePool{}

type envelopePool struct{ pool sync.Pool }

func (p *envelopePool) Get(length int) *[]byte {
	if length < collective.MaxMessage/8 {
		return new(make([]byte, length))
	}
	data, ok := p.pool.Get().(*[]byte)
	if !ok {
		data = new(make([]byte, collective.MaxMessage))
	}
	*data = (*data)[:length]
	return data
}

func (p *envelopePool) Put(data *[]byte) {
	if cap(*data) == collective.MaxMessage {
		p.pool.Put(data)
	}
}
