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
		return proto.Unmarshal(data.Materialize(), v.(proto.Message))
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
