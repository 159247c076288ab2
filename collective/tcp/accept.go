package tcp

import (
	"fmt"
	"slices"
	"time"

	"github.com/lockstep/lockstep/tensor"
)

// maxStrangers is how many handshakes may be under way besides one for each rank. Past that the oldest is dropped, so
// that callers who say nothing can neither use up the process nor keep a rank out.
const maxStrangers = 128

var errCrowdedOut = tensor.Errorf(tensor.Unavailable, "too many others have called since")

// accept answers calls until the transport is closed.
func (t *transport) accept() {
	for failures := 0; ; {
		socket, err := t.listener.AcceptTCP()
		if err != nil { // which may pass, as when the process is out of files
			t.noteMishap(err)
			if !pause(t.ctx, backoff(failures)) {
				return
			}
			failures++
			continue
		}
		failures = 0
		l := t.newLink(socket)
		t.addCaller(l)
		t.running.Go(func() { t.answer(l) })
	}
}

func (t *transport) addCaller(l *link) {
	var oldest *link
	t.mu.Lock()
	t.callers = append(t.callers, l)
	if len(t.callers) > t.Size()+maxStrangers {
		oldest = t.callers[0]
		t.callers = slices.Delete(t.callers, 0, 1)
	}
	t.mu.Unlock()
	if oldest != nil {
		oldest.end(errCrowdedOut)
	}
}

// removeCaller reports whether the caller was still there.
func (t *transport) removeCaller(l *link) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	before := len(t.callers)
	t.callers = slices.DeleteFunc(t.callers, func(other *link) bool { return other == l })
	return len(t.callers) < before
}

// answer serves a caller if it belongs to the job. One that does not changes nothing but the note of a mishap.
func (t *transport) answer(l *link) {
	var greeting hello
	err := l.during(t.ctx, func() (err error) {
		greeting, err = l.answer()
		return err
	})
	if !t.removeCaller(l) {
		return
	}
	if err != nil {
		t.noteRefusal(l, err)
		return
	}
	if err := t.admit(l, greeting); err != nil {
		t.noteRefusal(l, err)
		_ = l.reply(verdict{Refusal: failureOf(err)})
		l.end(err)
		return
	}
	_ = l.reply(verdict{Instance: t.Instance}) // the reader finds out what is wrong
	t.serve(greeting.From.Rank, l)
}

// admit lists the link, or returns why not.
func (t *transport) admit(l *link, greeting hello) (err error) {
	if err := t.identity.check(greeting); err != nil {
		return err
	}
	rank := greeting.From.Rank
	t.update(rank, func(p *peer) {
		switch {
		case t.ctx.Err() != nil:
			err = tensor.Errorf(tensor.Unavailable, "rank %d is closing its transport", t.Rank())
		case p.gone != nil: // so a process that was restarted alone waits for the others to be restarted too
			err = tensor.Errorf(tensor.Unavailable, "rank %d is still in an attempt of the job that rank %d has left", t.Rank(), rank)
		case t.Rank() == 0 && len(p.links) > 0:
			err = tensor.Errorf(tensor.AlreadyExists, "rank %d has joined already, from %s; give each process a rank of its own", rank, p.links[0].remoteHost())
		default:
			p.links = append(p.links, l)
			if t.Rank() == 0 {
				t.enrol(p, l.remoteHost(), greeting)
			}
		}
	})
	return err
}

// enrol records what rank 0 needs to know of a rank that has come. It needs the mutex.
func (t *transport) enrol(p *peer, host string, greeting hello) {
	p.endpoint = endpoint{Port: greeting.Endpoint.Port, Name: greeting.Endpoint.Name}
	if !isLoopback(host) {
		p.endpoint.Host = host
	}
	if greeting.Patience < time.Until(t.deadline) {
		t.deadline = time.Now().Add(greeting.Patience)
	}
}

func (t *transport) noteRefusal(l *link, err error) {
	if isFinal(err) {
		t.noteMishap(fmt.Errorf("rank %d refused a call from %s: %w", t.Rank(), l.remoteHost(), err))
	}
}

func (t *transport) noteMishap(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.mishap = err
}
