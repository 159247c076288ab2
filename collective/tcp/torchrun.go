package tcp

// Under torchrun, MASTER_ADDR and MASTER_PORT are those of the agent's key-value store. Rank 0 listens on any free port,
// and the others learn of that through the store.
//
// The store outlives a restart, and the agents do not agree on the number of the attempt. So an address must prove that it
// is fresh: a rank draws a ticket from a counter, and rank 0 keeps publishing its address with the last ticket that it has
// seen. One that comes with the rank's ticket, or a later one, is from a rank 0 that was alive after this rank started.

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"io"
	"net"
	"strconv"
	"time"

	"github.com/lockstep/lockstep/tensor"
)

// storePoll is the pause between two questions to the store.
const storePoll = 20 * time.Millisecond

// A posting is what rank 0 publishes.
type posting struct {
	Ticket int64
	Host   string // empty if it is the host that the launcher has named
	Port   int
}

// publish answers tickets until ctx ends.
func (t *transport) publish(ctx context.Context) {
	for tries := 0; ; tries++ {
		t.noteMishap(t.withStore(ctx, func(s *store) {
			posted := posting{Ticket: -1, Host: t.hostBeside(s), Port: t.listeningPort()}
			for s.err == nil {
				ticket := s.add(t.key("tickets"), 0)
				if ticket != posted.Ticket {
					posted.Ticket = ticket
					s.set(t.key("address"), encode(posted))
				}
				pause(ctx, storePoll)
			}
		}))
		if !pause(ctx, backoff(tries)) {
			return
		}
	}
}

// hostBeside returns this machine's address if the store is on another, as it may be once machines have come and gone.
func (t *transport) hostBeside(s *store) string {
	own := hostOf(s.conn.LocalAddr())
	if isLoopback(t.host) || isLoopback(own) || own == hostOf(s.conn.RemoteAddr()) {
		return ""
	}
	return own
}

// lookUp waits for a fresh address of rank 0.
func (t *transport) lookUp(ctx context.Context) error {
	return t.withStore(ctx, func(s *store) {
		ticket := s.add(t.key("tickets"), 1)
		for tries := 0; s.err == nil; tries++ {
			var posted posting
			if json.Unmarshal(s.get(t.key("address")), &posted) == nil && posted.Ticket >= ticket {
				t.takePosting(posted)
				return
			}
			pause(ctx, backoff(tries))
		}
	})
}

// takePosting never leaves loopback for a job that is on it, since anyone can write to the store.
func (t *transport) takePosting(posted posting) {
	t.port = strconv.Itoa(posted.Port)
	if !isLoopback(t.host) {
		named, _, _ := net.SplitHostPort(t.store) // it has been checked
		t.host = cmp.Or(posted.Host, named)
	}
}

func (t *transport) key(name string) string { return "/lockstep/" + t.Job + "/" + name }

// withStore connects for the length of use. Once ctx has ended, every request fails.
func (t *transport) withStore(ctx context.Context, use func(*store)) error {
	s := &store{}
	s.conn, s.err = (&net.Dialer{Timeout: t.Timeout}).DialContext(ctx, "tcp", t.store)
	if s.err == nil {
		stop := context.AfterFunc(ctx, func() { _ = s.conn.Close() })
		s.send(binary.LittleEndian.AppendUint32([]byte{storeValidate}, storeMagic))
		use(s)
		stop()
		_ = s.conn.Close()
	}
	switch {
	case s.err == nil:
		return nil
	case s.conn != nil && ctx.Err() != nil:
		return tensor.Errorf(tensor.Unavailable, "rank 0 has not put its address in torchrun's store at %s", t.store)
	}
	return tensor.Errorf(tensor.Unavailable, "torchrun's store at %s does not answer: %w", t.store, s.err)
}

// These are the requests of PyTorch's TCPStore that we use, and the word with which a client begins.
const (
	storeValidate   = 0
	storeSet        = 1
	storeCompareSet = 2
	storeAdd        = 4
	storeMagic      = 0x3C85F7CE

	maxStoreValue = 4 << 10
)

// A store is a client of a TCPStore. After the first error every request does nothing.
type store struct {
	conn net.Conn
	err  error
}

func (s *store) set(key string, value []byte) { s.send(storeRequest(storeSet, []byte(key), value)) }

// get returns nothing for a key that is not set. The store's own GET must not be asked for such a key.
func (s *store) get(key string) []byte {
	s.send(storeRequest(storeCompareSet, []byte(key), nil, nil))
	length := s.receiveWord()
	if length > maxStoreValue {
		s.err = errUnreadable
		return nil
	}
	return s.receive(int(length))
}

func (s *store) add(key string, amount uint64) int64 {
	s.send(binary.LittleEndian.AppendUint64(storeRequest(storeAdd, []byte(key)), amount))
	return int64(s.receiveWord())
}

func storeRequest(kind byte, fields ...[]byte) []byte {
	request := []byte{kind}
	for _, field := range fields {
		request = binary.LittleEndian.AppendUint64(request, uint64(len(field)))
		request = append(request, field...)
	}
	return request
}

func (s *store) send(request []byte) {
	if s.err == nil {
		_, s.err = s.conn.Write(request)
	}
}

func (s *store) receiveWord() uint64 { return binary.LittleEndian.Uint64(s.receive(8)) }

func (s *store) receive(length int) []byte {
	data := make([]byte, length)
	if s.err == nil {
		_, s.err = io.ReadFull(s.conn, data)
	}
	return data
}
