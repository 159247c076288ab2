package ccl

import (
	"bytes"
	"context"
	"fmt"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// An Observer is told of the calls of a group's members, possibly of several at once.
type Observer interface {
	// Call runs in place of a call, and makes it with [Observation.Proceed]. If it does not, the member leaves its groups
	// with the error, as if it had crashed.
	Call(*Observation) error
	// Wait says that a member is about to wait for what it has started.
	Wait(rank int, p *Pending)
}

// WithSimulation returns a collective.Option for a group that runs on a fake clock, under an observer. Its members
// never spin: that clock stands still until all have parked, so what they spin for would not come.
func WithSimulation[Option ~func(*C), C ~configFields](observer Observer) Option {
	return func(c *C) {
		config := Config(*c)
		config.observer, config.neverSpin = observer, true
		*c = C(config)
	}
}

// A hook is the observer behind collective.WithHook.
type hook func(rank int, call string, proceed func() error) error

func (h hook) Call(o *Observation) error { return h(o.comm.member.rank, o.String(), o.Proceed) }

func (hook) Wait(int, *Pending) {}

// An Observation is a call as an [Observer] sees it. Its members are named by their rank in the outermost group.
type Observation struct {
	ctx       context.Context
	comm      *Comm
	call      Call
	buffers   []Buffer // those that the call is made on
	given     Buffer   // the caller's, if it gave exactly one
	proceeded bool
	result    []byte
}

func (c *Comm) observed(ctx context.Context, asked *Call, buffers []Buffer) ([]byte, error) {
	o := &Observation{ctx: ctx, comm: c, call: *asked, buffers: append([]Buffer(nil), buffers...)}
	if len(buffers) == 1 {
		o.given = buffers[0]
	}
	err := c.member.observer.Call(o)
	if !o.proceeded {
		if err == nil {
			err = invalid.Argument("the hook neither proceeded nor failed")
		}
		c.member.leave(err, false)
	}
	return o.result, err
}

// Proceed makes the call.
func (o *Observation) Proceed() (err error) {
	if o.proceeded {
		return invalid.Argument("the hook proceeded twice")
	}
	o.proceeded = true
	o.result, err = o.comm.inOrder(o.ctx, &o.call, o.buffers)
	return err
}

// String says what was asked for, and at which line.
func (o *Observation) String() string { return (&request{Call: o.call, buffers: o.buffers}).String() }

// A Description says who made a call and where. It refers to none of the call's buffers.
type Description struct {
	Member  int
	Peer    int // the other end of a send or a receive, or else Nobody
	Kind    Kind
	Line    string
	DType   tensor.DType
	Started *Pending     // nil for a plain call
	Text    fmt.Stringer // costs nothing until it is printed
}

// Describe returns what there is to keep of the call.
func (o *Observation) Describe() Description {
	c := o.comm
	peer := Nobody
	if o.betweenTwo() && o.call.Peer >= 0 && o.call.Peer < len(c.ranks) {
		peer = c.ranks[o.call.Peer]
	}
	text := &summary{Call: o.call}
	text.Table = nil // it is the caller's
	for i := range o.buffers {
		text.dtype = o.buffers[i].dtype
		text.length += o.buffers[i].length()
	}
	return Description{Member: c.member.rank, Peer: peer, Kind: o.call.Kind, Line: o.call.line, DType: text.dtype, Started: c.started, Text: text}
}

func (o *Observation) betweenTwo() bool { return o.call.Kind == Send || o.call.Kind == Receive }

func (o *Observation) atRoot() bool { return o.comm.rank == o.call.Root }

func (o *Observation) reads() bool {
	if o.call.Kind == Broadcast || o.call.Kind == Scatter {
		return o.atRoot()
	}
	return o.call.Kind != Receive
}

func (o *Observation) writes() bool {
	switch o.call.Kind {
	case Broadcast:
		return !o.atRoot()
	case Reduce, Gather:
		return o.atRoot()
	default:
		return o.call.Kind != Send
	}
}

// Input returns the caller's memory that the call reads. Like Output and Result, it is nil for several tensors.
func (o *Observation) Input() []byte {
	if !o.reads() {
		return nil
	}
	return o.given.src
}

// Output returns the caller's memory that the call may write.
func (o *Observation) Output() []byte {
	if !o.writes() {
		return nil
	}
	return o.given.dst
}

// Result returns what the call has written.
func (o *Observation) Result() []byte {
	if !o.writes() || len(o.buffers) != 1 {
		return nil
	}
	return o.result
}

// Detach has the call made on copies of its buffer, until [Observation.Deliver]. It reports false for several tensors,
// and for an overlap that the call must see in order to refuse it.
func (o *Observation) Detach() bool {
	shared, nested := overlap(o.given.dst, o.given.src)
	if len(o.buffers) != 1 || shared && !nested {
		return false
	}
	o.buffers[0].dst = bytes.Clone(o.given.dst)
	o.buffers[0].src = bytes.Clone(o.given.src)
	return true
}

// Deliver puts the result of a detached call where it would have gone.
func (o *Observation) Deliver() {
	if output := o.Output(); o.writes() && len(o.result) <= len(output) {
		o.result = output[:copy(output, o.result)]
	}
}

// DependsOn reports whether the call is queued behind an earlier one, and may use memory that one of the two writes.
func (o *Observation) DependsOn(earlier *Observation) bool {
	if o.comm.membership != earlier.comm.membership {
		return false
	}
	if (o.betweenTwo() || earlier.betweenTwo()) && (o.call.Kind != earlier.call.Kind || o.call.Peer != earlier.call.Peer) {
		return false
	}
	readsOutput, _ := overlap(o.Input(), earlier.Output())
	writesOutput, _ := overlap(o.Output(), earlier.Output())
	writesInput, _ := overlap(o.Output(), earlier.Input())
	return readsOutput || writesOutput || writesInput || len(o.buffers) > 1 || len(earlier.buffers) > 1
}
