package transport

import (
	"bytes"
	"errors"
	"testing"

	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	kit "github.com/lockstep/lockstep/internal/testkit"
)

func TestFramingIsThatOfProtocolBuffers(t *testing.T) {
	t.Parallel()
	for _, size := range []int{0, 5, collective.MaxMessage / 2, collective.MaxMessage} {
		letter := func() *protocol.Letter {
			return &protocol.Letter{Group: 7, To: 1, Data: append((*frames{}.Get(size))[:0], bytes.Repeat([]byte{3}, size)...)}
		}
		encoded, plain, framed := kit.Must(codec{}.Marshal(letter())).Materialize(), &protocol.Letter{}, &protocol.Letter{}
		kit.OK(t, errors.Join(proto.Unmarshal(encoded, plain), codec{}.Unmarshal(mem.BufferSlice{mem.SliceBuffer(encoded)}, framed)))
		kit.Equal(t, []bool{proto.Equal(plain, letter()), proto.Equal(framed, letter())}, []bool{true, true})
		if size > 5 && (codec{}).Unmarshal(mem.BufferSlice{mem.SliceBuffer(encoded[:size])}, framed) == nil {
			t.Error("a letter that was cut short was read")
		}
	}
}

func TestAMessageOfTooManyFieldsIsLeftUnread(t *testing.T) {
	t.Parallel()
	all, encoded := &protocol.Requests{}, bytes.Repeat([]byte{0x0a, 0}, wire.MaxFields+1)
	kit.OK(t, codec{}.Unmarshal(mem.BufferSlice{mem.SliceBuffer(encoded)}, all))
	kit.Equal(t, len(all.All) == 1 && all.All[0] == Oversized, true)
}
