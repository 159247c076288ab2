package ccl

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

// The version of the protocol changes whenever a message does. All ends of a transport must use the same.
const (
	version1      = 1
	LatestVersion = 2
)

// A message is sent as a header and a payload. The header is 32 bytes, little-endian, which keeps the payload aligned:
//
//	0 protocol version   1 type   2 error code   3 world   4 from   6 to   8 group   16 round   24 value
const (
	HeaderSize = 32
	MaxPayload = 1 << maxPayloadLog
	MaxMessage = HeaderSize + MaxPayload

	maxPayloadLog = 20
)

type messageType uint8

const (
	msgData    messageType = iota + 1 // a chunk of value bytes in all; or in a check, a digest and its piggyback
	msgAbort                          // the round has failed, with the payload as the reason
	msgLeft                           // the sender will make no call in the group from the round on
	msgGoodbye                        // the sender will make no call in any group that it has not spoken of
	msgQuery                          // numbered by value: what are you doing, and have you entered the round?
	msgReply                          // to the query numbered by value; the payload is a reply in JSON
)

type header struct {
	typ             messageType
	code            tensor.Code
	world, from, to int
	group           groupID
	round           uint64
	value           uint64
}

func (h header) encode(scratch []byte, version byte) []byte {
	le := binary.LittleEndian
	b := append(slices.Grow(scratch[:0], HeaderSize), version, byte(h.typ), byte(h.code), byte(h.world))
	b = le.AppendUint16(le.AppendUint16(b, uint16(h.from)), uint16(h.to))
	return le.AppendUint64(le.AppendUint64(le.AppendUint64(b, uint64(h.group)), h.round), h.value)
}

// A message has one owner at a time: the transport, an inbox, and then the call that takes it, which releases it.
type message struct {
	header
	payload []byte
	frame   Frame    // holds the payload
	handoff *handoff // in place of one, to a leader in the same process
}

// newMessage returns one with room for a payload, which is not cleared.
func newMessage(size int) message {
	f := NewFrame(size)
	return message{payload: f.Bytes, frame: f}
}

var errUnreadable = errors.New("it sent a message that cannot be read; run one version of lockstep everywhere, and check the transport")

func decode(f Frame, version byte) (message, error) {
	b := f.Bytes
	if len(b) < HeaderSize || b[0] != version || messageType(b[1]) < msgData || messageType(b[1]) > msgReply || b[3] >= worldCount {
		return message{}, errUnreadable
	}
	le := binary.LittleEndian
	return message{payload: b[HeaderSize:], frame: f, header: header{
		messageType(b[1]), tensor.Code(b[2]), int(b[3]), int(le.Uint16(b[4:])), int(le.Uint16(b[6:])), groupID(le.Uint64(b[8:])), le.Uint64(b[16:]), le.Uint64(b[24:]),
	}}, nil
}

func (m message) release() { m.frame.Release() }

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
	return h, []byte(text[:min(len(text), MaxPayload)])
}
