package gpu

import (
	"math/bits"
	"sync"

	"github.com/lockstep/lockstep/internal/gpu/backend"
)

const (
	minPinned     = 16 << 10
	maxIdlePinned = 1 << 30
)

// A staging keeps pinned host memory for reuse, in powers of two, since pinning takes far longer than a copy.
type staging struct {
	driver backend.Driver

	mu        sync.Mutex // guards the rest
	lent      map[*byte][]byte
	idle      [bits.UintSize][][]byte // by the logarithm of the size
	idleBytes int
}

// take returns memory of a positive size.
func (s *staging) take(size int) (_ []byte, err error) {
	class := bits.Len(uint(max(size, minPinned) - 1))
	s.mu.Lock()
	defer s.mu.Unlock()
	var whole []byte
	if last := len(s.idle[class]) - 1; last >= 0 {
		whole, s.idle[class] = s.idle[class][last], s.idle[class][:last]
		s.idleBytes -= len(whole)
	} else {
		whole, err = s.driver.Pin(1 << class)
	}
	if err != nil {
		return nil, err
	}
	if s.lent == nil {
		s.lent = map[*byte][]byte{}
	}
	s.lent[&whole[0]] = whole
	return whole[:size], nil
}

// give takes back memory that no queue is using.
func (s *staging) give(pinned []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	whole := s.lent[&pinned[0]]
	delete(s.lent, &pinned[0])
	if s.idleBytes >= maxIdlePinned {
		s.driver.Unpin(whole)
		return
	}
	class := bits.Len(uint(len(whole) - 1))
	s.idle[class], s.idleBytes = append(s.idle[class], whole), s.idleBytes+len(whole)
}

// close is for when the queues are empty. It unpins the memory of lanes that have not waited too.
func (s *staging) close() {
	for _, whole := range s.lent {
		s.driver.Unpin(whole)
	}
	for _, class := range s.idle {
		for _, whole := range class {
			s.driver.Unpin(whole)
		}
	}
}
