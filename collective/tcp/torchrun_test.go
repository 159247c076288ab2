package tcp

import (
	"bufio"
	"encoding/binary"
	"io"
	"net"
	"strconv"
	"sync"
	"testing"
	"time"

	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

// A fakeStore answers the requests that we make of torchrun's store. The command's tests run the real one.
type fakeStore struct {
	mu     sync.Mutex // guards values
	values map[string]string
}

func startStore(t *testing.T, values map[string]string) (address string) {
	s, listener := &fakeStore{values: values}, kit.Must(net.Listen("tcp", kit.Loopback()))
	var serving sync.WaitGroup
	serving.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			serving.Go(func() { s.serve(conn) })
		}
	})
	t.Cleanup(func() {
		kit.OK(t, listener.Close())
		serving.Wait()
	})
	return listener.Addr().String()
}

func (s *fakeStore) serve(conn net.Conn) {
	defer conn.Close() //nolint:errcheck // the client has gone
	r := bufio.NewReader(conn)
	read := func(length uint64) []byte {
		data := make([]byte, length)
		_, _ = io.ReadFull(r, data) // a request is written whole
		return data
	}
	word := func() uint64 { return binary.LittleEndian.Uint64(read(8)) }
	field := func() string { return string(read(word())) }
	read(5)
	for kind, err := r.ReadByte(); err == nil; kind, err = r.ReadByte() {
		key := field()
		var answer []byte
		s.mu.Lock()
		switch kind {
		case storeSet:
			s.values[key] = field()
		case storeCompareSet:
			field()
			field()
			answer = storeRequest(0, []byte(s.values[key]))[1:]
		case storeAdd:
			count, _ := strconv.ParseUint(s.values[key], 10, 64) // absent is 0
			count += word()
			s.values[key], answer = strconv.FormatUint(count, 10), binary.LittleEndian.AppendUint64(nil, count)
		}
		s.mu.Unlock()
		_, _ = conn.Write(answer)
	}
}

func throughStore(address string) setup {
	return func(c *config) { c.store, c.port = address, "0" }
}

func TestAnEarlierAttemptsAddressIsNeverCalled(t *testing.T) {
	stale := kit.Must(net.Listen("tcp", kit.Loopback())).(*net.TCPListener) // another program has the port by now
	address := stale.Addr().String()
	posted := posting{Ticket: 5, Port: stale.Addr().(*net.TCPAddr).Port}
	store := startStore(t, map[string]string{"/lockstep//tickets": "5", "/lockstep//address": string(encode(posted))})
	_, err := start(t, address, 1, 3, withOptions(WithJoinTimeout(200*time.Millisecond)), throughStore(store))()
	kit.Error(t, err, tensor.DeadlineExceeded, "rank 0 did not let rank 1 join", "torchrun's store")
	for range 2 {
		all := joinAll(t, address, 3, throughStore(store))
		passOne(t, all[1], all[2])
	}
	kit.OK(t, stale.SetDeadline(time.Now().Add(10*time.Millisecond)))
	_, err = stale.Accept()
	kit.Equal(t, err != nil, true)
	kit.OK(t, stale.Close())
}
