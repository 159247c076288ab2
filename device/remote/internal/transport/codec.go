package transport

import (
	"bytes"
	"encoding/binary"
	"io"
	"slices"

	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/internal/ccl"
)

// codec is gRPC's codec for protocol buffers, without its copies of a letter's data. A large letter goes with its
// data as the first field, which is an order that any reader takes.
type codec struct{}

var dataTag = protowire.AppendTag(nil, 4, protowire.BytesType)

func (codec) Name() string { return "proto" }

// largeBytes is the size from which a letter's data is not worth copying.
const largeBytes = 64 << 10

// Marshal takes over the data of a letter, and of a client's chunks.
func (codec) Marshal(v any) (mem.BufferSlice, error) {
	var parts mem.BufferSlice
	m := v.(proto.Message)
	if l, ok := m.(*protocol.Letter); ok && len(l.Data) >= largeBytes {
		parts = append(parts, mem.SliceBuffer(protowire.AppendVarint(slices.Clip(dataTag), uint64(len(l.Data)))), mem.NewBuffer(new(l.Data), frames{}))
		l.Data = nil
	}
	rest, err := proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(ccl.NewFrame(proto.Size(m)).Bytes[:0], m)
	if requests, ok := m.(*protocol.Requests); ok {
		for _, request := range requests.All {
			ccl.AdoptFrame(request.GetChunk().GetData()).Release()
		}
	}
	return append(parts, mem.NewBuffer(&rest, frames{})), err
}

func (codec) Unmarshal(data mem.BufferSlice, v any) error {
	l, ok := v.(*protocol.Letter)
	head := make([]byte, len(dataTag)+binary.MaxVarintLen32)
	length, isData := bytes.CutPrefix(head[:data.CopyTo(head)], dataTag)
	size, digits := protowire.ConsumeVarint(length)
	if !ok || !isData || digits < 0 || size > collective.MaxMessage || int(size) > data.Len()-len(dataTag)-digits {
		whole := data.MaterializeToBuffer(frames{})
		defer whole.Free() // decoding copies what it keeps
		encoded, m := whole.ReadOnlyData(), v.(proto.Message)
		if requests, ok := m.(*protocol.Requests); ok && wire.TooManyFields(encoded, m) {
			requests.All = []*protocol.Request{Oversized} // gRPC would report an error from here as Internal
			return nil
		}
		return proto.Unmarshal(encoded, m)
	}
	r := data.Reader()
	defer r.Close() //nolint:errcheck // it only frees
	l.Data = ccl.NewFrame(int(size)).Bytes
	rest := make([]byte, data.Len()-len(dataTag)-digits-len(l.Data))
	for _, part := range [][]byte{head[:len(dataTag)+digits], l.Data, rest} {
		if _, err := io.ReadFull(r, part); err != nil {
			return err
		}
	}
	return proto.UnmarshalOptions{Merge: true}.Unmarshal(rest, l)
}

// Oversized stands for the requests of a message that has too many fields. Compare with it by address.
var Oversized = &protocol.Request{}
