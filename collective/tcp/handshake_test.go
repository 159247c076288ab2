package tcp

import (
	"bytes"
	"net"
	"sync"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

// A script is a connection whose other side says fixed bytes, whatever it is told.
type script struct {
	net.Conn
	says *bytes.Reader
}

func (s script) Read(buffer []byte) (int, error) { return s.says.Read(buffer) }
func (s script) Write(data []byte) (int, error)  { return len(data), nil }

// A recorder keeps what is written to a connection.
type recorder struct {
	net.Conn
	written *bytes.Buffer
}

func (r recorder) Write(data []byte) (int, error) {
	r.written.Write(data)
	return r.Conn.Write(data)
}

// overhear returns what each side says in a handshake that succeeds.
func overhear(s *security) (caller, listener []byte) {
	near, far := net.Pipe()
	var said, answered bytes.Buffer
	var listening sync.WaitGroup
	listening.Go(func() {
		h := handshake{security: s, stream: recorder{far, &answered}}
		kit.Must(h.answer())
		kit.Must(0, h.reply(verdict{Instance: "instance"}))
	})
	h := handshake{security: s, stream: recorder{near, &said}}
	kit.Must(h.call("", hello{From: identity{Job: "job", Rank: 1, Size: 2}}))
	listening.Wait()
	return said.Bytes(), answered.Bytes()
}

var securities = []security{{token: longToken}, kit.Must(fromToken(longToken))}

func TestTheTokenIsNeverSent(t *testing.T) {
	for _, s := range securities {
		caller, listener := overhear(&s)
		kit.Equal(t, bytes.Contains(append(caller, listener...), []byte(longToken)), false)
		kit.Equal(t, bytes.Contains(caller, []byte(`"job"`)), s.protection == plainTCP)
	}
}

// FuzzHandshake gives each side any bytes, starting from those of an earlier handshake. None can have the proof of a new one.
func FuzzHandshake(f *testing.F) {
	for _, s := range securities {
		caller, listener := overhear(&s)
		f.Add(caller)
		f.Add(listener)
	}
	f.Add([]byte(nil))
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, s := range securities {
			listener := handshake{security: &s, stream: script{says: bytes.NewReader(data)}}
			_, answerErr := listener.answer()
			caller := handshake{security: &s, stream: script{says: bytes.NewReader(data)}}
			_, callErr := caller.call("", hello{})
			for _, err := range []error{answerErr, callErr} {
				if err == nil || tensor.CodeOf(err) == tensor.Unknown && !isNetworkError(err) {
					t.Errorf("over %v, the handshake gave %v", s.protection, err)
				}
			}
		}
	})
}

// FuzzHello is for what a caller that has the token can say.
func FuzzHello(f *testing.F) {
	own := identity{Job: "job", Instance: "instance", Size: 2}
	f.Add(encode(hello{From: identity{Job: "job", Rank: 1, Size: 2}}))
	f.Add(encode(hello{From: identity{Job: "job", Rank: -1, Size: 2}, Patience: -1 << 63}))
	f.Fuzz(func(t *testing.T, data []byte) {
		var greeting hello
		if decode(data, &greeting) != nil || own.check(greeting) != nil {
			return
		}
		kit.Equal(t, []any{greeting.From.Job, greeting.From.Rank, greeting.From.Size}, []any{"job", 1, 2})
	})
}
