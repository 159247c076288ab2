package tcp

import (
	"cmp"
	"crypto/hmac"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"time"

	"github.com/lockstep/lockstep/tensor"
)

// A handshake has these steps, after which the connection carries frames in both directions:
//
//  1. The caller and then the listener send a preamble: the magic word, the version, the protection and a nonce. No
//     version may change that, so that any two can tell each other apart.
//  2. They start TLS, unless the protection is plain TCP. The listener then sends a heartbeat, which says that it has
//     accepted the caller's certificate.
//  3. The caller sends a hello, and the listener a verdict. Each has a proof of the token, and the listener says nothing
//     about its job to a caller that has none.
const (
	magic           = "lockstep"
	protocolVersion = 1
	nonceSize       = 22
	preambleSize    = len(magic) + 2 + nonceSize

	maxHandshakeBody = 8 << 10 // all that a stranger can have us allocate
)

// An identity is what a process says that it is.
type identity struct {
	Job, Attempt string
	Instance     string // rank 0 draws it, and tells each rank that it admits
	Rank, Size   int
	Timeout      time.Duration
}

type hello struct {
	Proof []byte
	From  identity
	To    int // the rank that the caller expects

	// These are for rank 0.
	Endpoint endpoint      // the host is left to rank 0, which sees it
	Patience time.Duration // for how much longer the caller will wait for the others
}

type verdict struct {
	Proof    []byte
	Refusal  *failure // with the code Unavailable if the caller may try again
	Instance string
}

// A handshake is one side's state.
type handshake struct {
	security   *security
	stream     net.Conn // the socket, and from step 2 on any TLS over it
	sealer     *sealer  // nil without TLS
	transcript []byte   // both preambles, and a secret of the TLS session, so that a proof cannot be relayed
}

// call is the caller's side. name is what a certificate must have.
func (h *handshake) call(name string, greeting hello) (verdict, error) {
	own := h.preamble()
	if _, err := h.stream.Write(own); err != nil {
		return verdict{}, err
	}
	other, err := h.readPreamble()
	if err != nil {
		return verdict{}, err
	}
	if err := h.agree(own, other, other); err != nil {
		return verdict{}, err
	}
	if err := h.startClient(name); err != nil {
		return verdict{}, err
	}
	greeting.Proof = h.security.proof("caller", h.transcript)
	if err := h.write(helloFrame, greeting); err != nil {
		return verdict{}, err
	}
	var v verdict
	if err := h.read(verdictFrame, &v); err != nil {
		return verdict{}, err
	}
	if !hmac.Equal(v.Proof, h.security.proof("listener", h.transcript)) {
		return verdict{}, errWrongToken
	}
	return v, v.Refusal.err()
}

// answer is the listener's side, up to the hello of a caller that has the token. That caller then waits for [handshake.reply].
func (h *handshake) answer() (hello, error) {
	other, err := h.readPreamble()
	if err != nil {
		return hello{}, err
	}
	own := h.preamble()
	if _, err := h.stream.Write(own); err != nil {
		return hello{}, err
	}
	if err := h.agree(other, own, other); err != nil {
		return hello{}, err
	}
	if err := h.startServer(); err != nil {
		return hello{}, err
	}
	var greeting hello
	if err := h.read(helloFrame, &greeting); err != nil {
		return hello{}, err
	}
	if !hmac.Equal(greeting.Proof, h.security.proof("caller", h.transcript)) {
		_ = h.write(verdictFrame, verdict{}) // with no proof, from which a stranger could guess the token
		return hello{}, errWrongToken
	}
	return greeting, nil
}

func (h *handshake) reply(v verdict) error {
	v.Proof = h.security.proof("listener", h.transcript)
	return h.write(verdictFrame, v)
}

func (h *handshake) preamble() []byte {
	nonce := make([]byte, nonceSize)
	_, _ = rand.Read(nonce) // it never fails
	return slices.Concat([]byte(magic), []byte{protocolVersion, byte(h.security.protection)}, nonce)
}

// readPreamble looks at the magic word before it waits for more, since another protocol may send no more.
func (h *handshake) readPreamble() ([]byte, error) {
	preamble := make([]byte, preambleSize)
	if _, err := io.ReadFull(h.stream, preamble[:len(magic)]); err != nil {
		return nil, err
	}
	if string(preamble[:len(magic)]) != magic {
		return nil, errUnreadable
	}
	_, err := io.ReadFull(h.stream, preamble[len(magic):])
	return preamble, err
}

// agree begins the transcript, and checks the other side's preamble, which is one of the two. Neither side yields to the
// other, so nobody between them can weaken the protection.
func (h *handshake) agree(callers, listeners, others []byte) error {
	h.transcript = slices.Concat(callers, listeners)
	version, protected := others[len(magic)], protection(others[len(magic)+1])
	if version != protocolVersion {
		return tensor.Errorf(tensor.FailedPrecondition, "it speaks version %d of the protocol, and this process version %d; run one release of lockstep everywhere", version, protocolVersion)
	}
	if protected != h.security.protection {
		return tensor.Errorf(tensor.FailedPrecondition, "it uses %v, and this process %v; give all ranks the same address and TLS settings", protected, h.security.protection)
	}
	return nil
}

func (h *handshake) startClient(name string) error {
	if h.security.tls == nil {
		return nil
	}
	config := h.security.tls.Clone()
	config.ServerName = cmp.Or(config.ServerName, name)
	if err := h.startTLS(tls.Client, config); err != nil {
		return err
	}
	return explainTLS(h.read(heartbeatFrame, new(struct{})))
}

func (h *handshake) startServer() error {
	if h.security.tls == nil {
		return nil
	}
	if err := h.startTLS(tls.Server, h.security.tls); err != nil {
		return err
	}
	return h.write(heartbeatFrame, struct{}{})
}

func (h *handshake) startTLS(side func(net.Conn, *tls.Config) *tls.Conn, config *tls.Config) error {
	h.sealer = &sealer{Conn: h.stream}
	session := side(h.sealer, config)
	h.stream, h.sealer.session = session, session
	if err := session.Handshake(); err != nil {
		return explainTLS(err)
	}
	state := session.ConnectionState()
	secret, err := state.ExportKeyingMaterial("EXPERIMENTAL lockstep ranks", nil, 32)
	h.transcript = append(h.transcript, secret...)
	return explainTLS(err)
}

// explainTLS gives a code to a refusal, and leaves a failure of the network as it is.
func explainTLS(err error) error {
	if err == nil || isNetworkError(err) || tensor.CodeOf(err) != tensor.Unknown {
		return err
	}
	return tensor.Errorf(tensor.Unauthenticated, "%w; check that all ranks have the same token, and certificates that the others trust, with the clientAuth usage if clients are verified", err)
}

func isNetworkError(err error) bool {
	_, fromSystem := errors.AsType[*os.SyscallError](err)
	return fromSystem || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, net.ErrClosed)
}

func (h *handshake) write(kind frameKind, body any) error {
	text := encode(body)
	_, err := h.stream.Write(append(appendPrefix(nil, kind, len(text)), text...))
	return err
}

func (h *handshake) read(want frameKind, into any) error {
	var prefix [prefixSize]byte
	if _, err := io.ReadFull(h.stream, prefix[:]); err != nil {
		return err
	}
	kind, length := parsePrefix(prefix)
	if kind != want || length > maxHandshakeBody {
		return errUnreadable
	}
	body := make([]byte, length)
	if _, err := io.ReadFull(h.stream, body); err != nil {
		return err
	}
	return decode(body, into)
}

// check returns why a caller does not belong to the job of a rank with this identity. Both sides may show the error, so
// it says whose each value is.
func (own identity) check(greeting hello) error {
	refuse := func(format string, args ...any) error {
		return tensor.Errorf(tensor.FailedPrecondition, format, args...)
	}
	other := greeting.From
	joining := own.Rank == 0 && other.Instance == ""
	switch {
	case other.Job != own.Job:
		return refuse("the caller is of job %.256q, and rank %d of another job, %q; give each job an address of its own", other.Job, own.Rank, own.Job)
	case other.Attempt != own.Attempt:
		return refuse("the caller is of attempt %.256q, and rank %d of another attempt, %q; end the earlier one", other.Attempt, own.Rank, own.Attempt)
	case other.Instance != own.Instance && !joining:
		return refuse("the caller has joined another attempt of the job than rank %d; end the earlier one", own.Rank)
	case other.Size != own.Size:
		return refuse("the job's size is %d for the caller, and %d for rank %d; give all ranks the same", other.Size, own.Size, own.Rank)
	case other.Timeout != own.Timeout:
		return refuse("the timeout is %v for the caller, and %v for rank %d; give all ranks the same", other.Timeout, own.Timeout, own.Rank)
	case greeting.To != own.Rank:
		return refuse("the caller wants rank %d, and has reached rank %d; check the address", greeting.To, own.Rank)
	case other.Rank < 0 || other.Rank >= own.Size || other.Rank == own.Rank:
		return refuse("the caller cannot be rank %d; give each process a rank of its own, from 0 to %d", other.Rank, own.Size-1)
	}
	return nil
}
