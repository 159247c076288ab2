package tcp

import (
	"bytes"
	"crypto/tls"
	"io"
	"net"
	"sync"
)

// A sealer is the socket as TLS sees it. A TLS session does not survive a write that is cut short, so after the handshake
// the sealer keeps the records, and the link writes them as it would plain bytes. That also takes one system call for a
// message, and not one for each record.
type sealer struct {
	net.Conn
	session *tls.Conn

	mu      sync.Mutex    // guards the fields below, since TLS also writes from Read, to send an alert
	source  io.Reader     // in place of the socket, or nil during the handshake; it is set before the link is read, so Read needs no lock
	records *bytes.Buffer // or nil
}

var recordBuffers = sync.Pool{New: func() any { return new(bytes.Buffer) }}

// keep ends the handshake's direct reads and writes.
func (s *sealer) keep(source io.Reader) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.source = source
}

func (s *sealer) Read(buffer []byte) (int, error) {
	if s.source == nil {
		return s.Conn.Read(buffer)
	}
	return s.source.Read(buffer)
}

func (s *sealer) Write(record []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.source == nil {
		return s.Conn.Write(record)
	}
	if s.records == nil {
		s.records = recordBuffers.Get().(*bytes.Buffer)
		s.records.Reset()
	}
	return s.records.Write(record)
}

// seal encrypts a frame, whose head is not empty. The caller puts the records back into recordBuffers.
func (s *sealer) seal(head, payload []byte) (*bytes.Buffer, error) {
	if _, err := s.session.Write(head); err != nil {
		return nil, err
	}
	if _, err := s.session.Write(payload); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	records := s.records
	s.records = nil
	return records, nil
}
