package tcp

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/internal/spin"
)

// Each link has a goroutine that reads whenever something has come. Waking it costs several times as much as a small
// message, so a call that waits for one reads the link itself for a while.

// readBuffer takes a small message in one system call. The rest of a larger one goes straight to its frame.
const readBuffer = 8 << 10

// errWouldBlock is a timeout, since that is the one error after which a TLS session can read on.
var errWouldBlock = os.ErrDeadlineExceeded

// A reader is the receiving half of a link. It can stop in the middle of a frame.
type reader struct {
	mu      sync.Mutex // guards the rest; where reads cannot be polled, the link's goroutine always holds it
	source  *bufio.Reader
	deliver func(frameKind, ccl.Frame) error
	err     error // why no more will come

	prefix [prefixSize]byte
	body   ccl.Frame // has no bytes until the prefix is whole
	filled int       // of whichever is being read
	total  int       // bytes so far
}

// startReading is for a link whose handshake is over.
func (t *transport) startReading(from int, l *link) {
	source := io.Reader(l.raw)
	if l.sealer != nil {
		l.sealer.keep(l.raw)
		source = l.stream
	}
	l.reader.mu.Lock()
	defer l.reader.mu.Unlock()
	l.reader.source = bufio.NewReaderSize(source, readBuffer)
	l.reader.deliver = func(kind frameKind, body ccl.Frame) error {
		if kind == messageFrame {
			t.Deliver(from, body)
			return nil
		}
		defer body.Release()
		return t.readControl(from, kind, body.Bytes)
	}
}

// readToEnd returns why no more will come.
func (l *link) readToEnd() error {
	r := &l.reader
	err := l.raw.whenReadable(func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		l.drain()
		return r.err != nil
	})
	r.mu.Lock()
	defer r.mu.Unlock()
	r.err = cmp.Or(r.err, err) // so that no poll delivers anything more
	return r.err
}

// drain reads all that has come. Nothing may stay in a buffer, since only the socket wakes the link's goroutine. It needs the
// reader's mutex.
func (l *link) drain() {
	r := &l.reader
	for r.err == nil {
		err := l.readFrame()
		if errors.Is(err, errWouldBlock) {
			return
		}
		r.err = err
	}
}

func (l *link) readFrame() error {
	r := &l.reader
	if r.body.Bytes == nil {
		if err := l.fill(r.prefix[:]); err != nil {
			return err
		}
		kind, length := parsePrefix(r.prefix)
		if kind == messageFrame && length > collective.MaxMessage {
			return errUnreadable
		}
		r.body = ccl.NewFrame(length)
	}
	if err := l.fill(r.body.Bytes); err != nil {
		return err
	}
	kind, _ := parsePrefix(r.prefix)
	body := r.body
	r.body = ccl.Frame{}
	return r.deliver(kind, body)
}

// fill counts any bytes as a sign of life, so that a large message on a slow network is no silence.
func (l *link) fill(buffer []byte) error {
	r := &l.reader
	for r.filled < len(buffer) {
		n, err := r.source.Read(buffer[r.filled:])
		if n > 0 {
			r.filled, r.total = r.filled+n, r.total+n
			l.heard()
		}
		if err != nil && r.filled < len(buffer) {
			return err
		}
	}
	r.filled = 0
	return nil
}

// poll reads what has come, unless another goroutine is doing so, and reports whether there was anything.
func (l *link) poll() bool {
	r := &l.reader
	if !canPoll || !r.mu.TryLock() {
		return false
	}
	defer r.mu.Unlock()
	if r.source == nil || r.err != nil {
		return false
	}
	before := r.total
	l.drain()
	if r.err != nil {
		_ = l.socket.SetReadDeadline(time.Unix(1, 0)) // which wakes the link's goroutine
	}
	return r.total > before
}

// A spinner counts the polls that have been in vain.
type spinner int

// A wait goes on for about a millisecond, in which the ranks of a step mostly catch up with each other.
const idlePolls, pollsPerYield = 1000, 16

// lasts pauses after a poll that has come to nothing, and reports whether another is worth it.
func (p *spinner) lasts(progressed bool) bool {
	if progressed {
		*p = 0
		return true
	}
	*p++
	yieldCore()
	return canPoll && *p < idlePolls && (*p%pollsPerYield != 0 || spin.Yield())
}

// Poll implements [ccl.Poller].
func (t *transport) Poll(ctx context.Context, from int, changed chan struct{}) {
	for p := spinner(0); ctx.Err() == nil; {
		progressed := t.pollPeer(from)
		if len(changed) > 0 || !p.lasts(progressed) {
			return
		}
	}
}

// pollPeer polls all links to a rank, which may send on any.
func (t *transport) pollPeer(rank int) (progressed bool) {
	if links := t.peers[rank].polled.Load(); links != nil {
		for _, l := range *links {
			progressed = l.poll() || progressed
		}
	}
	return progressed
}
