package ccl

import (
	"context"
	"sync"
)

// An Inbound is the receiving half of a transport of ours, which embeds it. It queues what arrives for Receive. Once a
// group has taken the transport over, each message goes straight to its member instead, with no copy and no goroutine between.
type Inbound struct {
	changed chan struct{} // holds at most one signal, for Receive

	mu      sync.Mutex // guards the fields below; it is held while a message is forwarded, and taken before an endpoint's
	queue   []arrival
	forward func(arrival) // or nil
	failure error
}

// An arrival is a message, or the news that its sender is gone.
type arrival struct {
	from  int
	frame Frame
	err   error
}

// NewInbound returns an empty one.
func NewInbound() *Inbound { return &Inbound{changed: make(chan struct{}, 1)} }

// Deliver takes over a message. It never waits.
func (in *Inbound) Deliver(from int, f Frame) { in.add(arrival{from: from, frame: f}) }

// Lose reports that a rank has closed or cannot be reached. Call it once, after that rank's last message.
func (in *Inbound) Lose(from int, cause error) { in.add(arrival{from: from, err: cause}) }

// Fail has Receive return an error once the queue is empty. The first one counts.
func (in *Inbound) Fail(err error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.failure == nil {
		in.failure = err
	}
	Signal(in.changed)
}

func (in *Inbound) add(a arrival) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.forward != nil {
		in.forward(a)
		return
	}
	in.queue = append(in.queue, a)
	Signal(in.changed)
}

// Receive is that of a [Transport].
func (in *Inbound) Receive(ctx context.Context, buffer []byte) (from, size int, err error) {
	for {
		if a, ok := in.take(); ok {
			defer a.frame.Release()
			return a.from, copy(buffer, a.frame.Bytes), a.err
		}
		select {
		case <-in.changed:
		case <-ctx.Done():
			return -1, 0, ctx.Err()
		}
	}
}

// Ready reports whether Receive would return at once.
func (in *Inbound) Ready() bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	return len(in.queue) > 0 || in.failure != nil
}

// Serve takes the place of Receive for a group. It returns why nothing more can be received. A transport that has to
// fetch its messages overrides it.
func (in *Inbound) Serve(ctx context.Context) error {
	_, _, err := in.Receive(ctx, nil)
	return err
}

func (in *Inbound) take() (a arrival, ok bool) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if len(in.queue) == 0 {
		return arrival{from: -1, err: in.failure}, in.failure != nil
	}
	a, in.queue[0] = in.queue[0], arrival{}
	in.queue = in.queue[1:]
	return a, true
}

// A forwarder is a transport that embeds an Inbound.
type forwarder interface {
	forwardTo(func(arrival))
	Serve(context.Context) error
}

func (in *Inbound) forwardTo(forward func(arrival)) {
	in.mu.Lock()
	defer in.mu.Unlock()
	for _, a := range in.queue {
		forward(a)
	}
	in.queue, in.forward = nil, forward
}

// Signal leaves a token in a channel with room for one, and never waits.
func Signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
