package collective

import (
	"context"
	"encoding/binary"
	"errors"
	"sync"

	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

// MaxMessage is the size of the largest message that a [Transport] has to carry.
const MaxMessage = headerSize + maxPayload

// A Transport carries one member's messages to and from the others. Between any two members, each message arrives
// whole, once, and in order. It knows nothing of collectives: matching, checking, chunking and reporting failures
// are all done above it. testutil.TestTransport checks one.
type Transport interface {
	// Rank and Size place this member in its group. They never change.
	Rank() int
	Size() int

	// Send sends header and payload, one after the other, as one message to another member. It may wait until that
	// member receives, but must end when ctx does, having sent the whole message or none of it. It must not change
	// the slices, or use them after it returns. Calls may overlap with each other and with Receive.
	Send(ctx context.Context, to int, header, payload []byte) error

	// Receive waits for a message from any member, and copies it into buffer, which holds MaxMessage bytes.
	// Calls do not overlap. If a member has closed or cannot be reached, Receive says so once, after that member's
	// last message, by returning its rank with an error. With any other error, such as the end of ctx, from is -1.
	Receive(ctx context.Context, buffer []byte) (from, size int, err error)

	// Close frees the transport. Messages that have been sent must still be delivered.
	Close() error
}

// A message is a header and a payload. The header is 32 bytes, little-endian, which keeps the payload aligned:
//
//	0 protocol version   1 purpose   4 error code   8 group   16 round   24 value
const (
	protocolVersion = 1
	headerSize      = 32
	maxPayload      = 256 << 10
)

type purpose uint8

const (
	forData     purpose = iota + 1 // a chunk of value bytes in all
	forAbort                       // the round has failed, with the payload as the reason
	forLeft                        // the sender will make no call in the group from the round on
	forGoodbye                     // the sender will make no call in any group that it has not spoken of
	forQuestion                    // numbered by value: what are you doing, and have you entered the round?
	forAnswer                      // to the question numbered by value; the payload is a reply in JSON
)

type header struct {
	purpose purpose
	code    tensor.Code
	group   groupID
	round   uint64
	value   uint64
}

func (h header) encode(b *[headerSize]byte) []byte {
	b[0], b[1] = protocolVersion, byte(h.purpose)
	binary.LittleEndian.PutUint32(b[4:], uint32(h.code))
	binary.LittleEndian.PutUint64(b[8:], uint64(h.group))
	binary.LittleEndian.PutUint64(b[16:], h.round)
	binary.LittleEndian.PutUint64(b[24:], h.value)
	return b[:]
}

type message struct {
	header
	payload []byte
	pooled  *[]byte // holds the payload, if that is large
}

var messageBuffers = sync.Pool{New: func() any { return new(memory.New(MaxMessage)) }}

func decode(b []byte) (message, error) {
	if len(b) < headerSize || b[0] != protocolVersion || purpose(b[1]) < forData || purpose(b[1]) > forAnswer {
		return message{}, errors.New("it sent a message that cannot be read; run one version of lockstep everywhere, and check the transport")
	}
	le := binary.LittleEndian
	return message{header: header{purpose(b[1]), tensor.Code(le.Uint32(b[4:])), groupID(le.Uint64(b[8:])), le.Uint64(b[16:]), le.Uint64(b[24:])}, payload: b[headerSize:]}, nil
}

func (m message) release() {
	if m.pooled != nil {
		messageBuffers.Put(m.pooled)
	}
}

// cause returns the error that the message carries, if any.
func (m message) cause() error {
	if m.code == 0 {
		return nil
	}
	return tensor.Errorf(m.code, "%s", m.payload)
}

func withCause(h header, cause error) (header, []byte) {
	if cause == nil {
		return h, nil
	}
	text := cause.Error()
	h.code = tensor.CodeOf(cause)
	return h, []byte(text[:min(len(text), maxPayload)])
}
