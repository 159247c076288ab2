package tcp

import (
	"encoding/binary"
	"encoding/json"

	"github.com/lockstep/lockstep/tensor"
)

// A frame is a prefix and a body. The prefix is a little-endian word, with the kind in its low byte and the body's length
// in the other three. The body is JSON, except that of a message.
const (
	prefixSize = 4
	maxBody    = 1<<24 - 1
)

type frameKind byte

const (
	messageFrame   frameKind = iota + 1 // what Send was given
	heartbeatFrame                      // empty
	goodbyeFrame                        // empty; the last that its sender sends
	departureFrame
	rosterFrame
	helloFrame
	verdictFrame
)

var errUnreadable = tensor.Errorf(tensor.DataLoss, "it sent something that is not lockstep's protocol")

func appendPrefix(to []byte, kind frameKind, length int) []byte {
	return binary.LittleEndian.AppendUint32(to, uint32(length)<<8|uint32(kind))
}

func parsePrefix(prefix [prefixSize]byte) (kind frameKind, length int) {
	word := binary.LittleEndian.Uint32(prefix[:])
	return frameKind(word), int(word >> 8)
}

func decode(body []byte, into any) error {
	if json.Unmarshal(body, into) != nil {
		return errUnreadable
	}
	return nil
}

func encode(body any) []byte {
	text, _ := json.Marshal(body) // ours hold only numbers and strings
	return text
}

// A failure is an error as it travels.
type failure struct {
	Code tensor.Code
	Text string
}

func failureOf(err error) *failure {
	if err == nil {
		return nil
	}
	return &failure{tensor.CodeOf(err), err.Error()}
}

func (f *failure) err() error {
	if f == nil {
		return nil
	}
	return tensor.Errorf(f.Code, "%s", f.Text)
}
