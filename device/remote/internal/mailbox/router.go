package mailbox

import (
	"cmp"
	"context"
	"io"
	"maps"
	"math"
	"slices"
	"sync"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/transport"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// A Router holds the letters of one client's collectives for the members that are in this process.
type Router struct {
	memory Quota

	mu      sync.Mutex             // guards the fields below
	boxes   map[[2]uint64]*Mailbox // by group and end
	latest  uint64                 // the group whose description gave the next two
	horizon uint64                 // the groups before it are over,
	running []uint64               // except for these
	lost    map[string]error       // by the identity of a place
}

// A Mailbox is one end of a group's collective.Transport. Letters may come before it is opened.
type Mailbox struct {
	office  *Router
	group   uint64
	rank    int
	places  []string // the identity of each end's
	send    func(ctx context.Context, l *protocol.Letter) error
	arrived chan struct{}

	// The office's mutex guards these.
	letters  []*protocol.Letter
	broken   map[string]error // places that only this member has lost
	gone     map[int]bool     // reported already
	closed   bool
	cost     int   // what the box is charged, apart from its letters
	overflow error // why it has dropped a letter, and all after that
}

const (
	// letterOverhead is charged for each letter and each mailbox.
	letterOverhead = 512
	// spareBoxes may be made when memory has run out, so that their steps can learn of that and fail alone.
	spareBoxes = 4 * wire.MaxLanes
)

func NewRouter(memory Quota) *Router {
	if memory == nil {
		memory = unlimited{}
	}
	return &Router{memory: memory, boxes: map[[2]uint64]*Mailbox{}, lost: map[string]error{}}
}

// box needs the mutex. It returns nil for a group that is over.
func (o *Router) box(group uint64, rank int) (*Mailbox, error) {
	key := [2]uint64{group, uint64(rank)}
	if o.boxes[key] != nil || o.over(group) {
		return o.boxes[key], nil
	}
	b := &Mailbox{office: o, group: group, rank: rank, arrived: make(chan struct{}, 1), gone: map[int]bool{}, broken: map[string]error{}}
	switch err := o.memory.Reserve(letterOverhead); {
	case err == nil:
		b.cost = letterOverhead
	case len(o.boxes) >= spareBoxes:
		return nil, err
	}
	o.boxes[key] = b
	return b, nil
}

// over needs the mutex.
func (o *Router) over(group uint64) bool {
	_, running := slices.BinarySearch(o.running, group)
	return group < o.horizon && !running || group == math.MaxUint64
}

func (o *Router) IsOver(group uint64) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.over(group)
}

func (o *Router) Deliver(l *protocol.Letter) error {
	if len(l.GetData()) > collective.MaxMessage {
		return invalid.Argument("a letter has %d bytes, and may have %d", len(l.Data), collective.MaxMessage)
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	b, err := o.box(l.GetGroup(), int(l.GetTo()))
	if b == nil || b.closed || b.overflow != nil {
		return err
	}
	b.overflow = o.memory.Reserve(cap(l.Data) + letterOverhead)
	if b.overflow == nil {
		b.letters = append(b.letters, l)
	}
	signal(b.arrived)
	return nil
}

// Open charges the cost until the mailbox is closed.
func (o *Router) Open(group uint64, rank int, places []string, cost int, send func(context.Context, *protocol.Letter) error) (*Mailbox, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	b, err := o.box(group, rank)
	if b == nil || b.places != nil || b.closed {
		return nil, cmp.Or(err, invalid.Argument("end %d of group %d has been there already", rank, group))
	}
	if err := o.memory.Reserve(cost); err != nil {
		return nil, err
	}
	b.places, b.send = places, send
	b.cost += cost
	return b, nil
}

// Expire forgets the groups that were over when the client made the given one.
func (o *Router) Expire(news *protocol.Group) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if news.Id <= o.latest {
		return
	}
	o.latest, o.horizon, o.running = news.Id, min(max(news.Oldest, news.Horizon), news.Id), news.Running
	o.sweep()
}

// Close forgets all groups.
func (o *Router) Close() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.latest, o.horizon, o.running = math.MaxUint64, math.MaxUint64, nil
	o.sweep()
}

// sweep needs the mutex.
func (o *Router) sweep() {
	for key, b := range o.boxes {
		if o.over(b.group) {
			b.shut()
			o.memory.Release(b.cost)
			delete(o.boxes, key)
		}
	}
}

// MarkLost tells every member, now or later, that those at a place are out of reach. A nil cause takes that back.
func (o *Router) MarkLost(place string, cause error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if cause == nil {
		delete(o.lost, place)
		return
	}
	o.lost[place] = cause
	for _, b := range o.boxes {
		signal(b.arrived)
	}
}

// MarkLostForOpen is lose for only the members that are there now, since the place may link up again.
func (o *Router) MarkLostForOpen(place string, cause error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, b := range o.boxes {
		if slices.Contains(b.places, place) {
			b.broken[place] = cause
			signal(b.arrived)
		}
	}
}

func (b *Mailbox) Rank() int { return b.rank }
func (b *Mailbox) Size() int { return len(b.places) }

func (b *Mailbox) Send(ctx context.Context, to int, header, payload []byte) error {
	if to < 0 || to >= len(b.places) || len(header)+len(payload) == 0 || len(header)+len(payload) > collective.MaxMessage {
		return invalid.Argument("cannot send %d bytes to member %d of %d", len(header)+len(payload), to, len(b.places))
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	data := append(append(transport.GetBuffer(len(header) + len(payload))[:0], header...), payload...)
	return b.send(ctx, &protocol.Letter{Group: b.group, From: uint32(b.rank), To: uint32(to), Data: data})
}

func (b *Mailbox) Receive(ctx context.Context, buffer []byte) (from, size int, err error) {
	for {
		if from, size, err = b.next(buffer); from >= 0 || err != nil {
			return from, size, err
		}
		select {
		case <-b.arrived:
		case <-ctx.Done():
			return -1, 0, ctx.Err()
		}
	}
}

// KeepsNoBuffer lets each step's group reuse the buffer that the last one received into.
func (*Mailbox) KeepsNoBuffer() {}

func (b *Mailbox) next(buffer []byte) (from, size int, err error) {
	b.office.mu.Lock()
	defer b.office.mu.Unlock()
	for len(b.letters) > 0 {
		l := b.letters[0]
		b.letters[0], b.letters = nil, b.letters[1:]
		b.office.memory.Release(cap(l.Data) + letterOverhead)
		switch from = int(l.From); {
		case from >= len(b.places) || from == b.rank || b.gone[from]:
		case len(l.Data) == 0:
			b.gone[from] = true
			return from, 0, io.EOF
		default:
			defer transport.PutBuffer(&l.Data)
			return from, copy(buffer, l.Data), nil
		}
	}
	if b.closed {
		return -1, 0, tensor.Errorf(tensor.Canceled, "the group's step is over")
	}
	for rank := 0; (len(b.office.lost)+len(b.broken) > 0 || b.overflow != nil) && rank < len(b.places); rank++ {
		if cause := cmp.Or(b.office.lost[b.places[rank]], b.broken[b.places[rank]], b.overflow); cause != nil && !b.gone[rank] && rank != b.rank {
			b.gone[rank] = true
			return rank, 0, cause
		}
	}
	return -1, 0, nil
}

// shut needs the mutex.
func (b *Mailbox) shut() {
	for _, l := range b.letters {
		b.office.memory.Release(cap(l.Data) + letterOverhead)
	}
	kept := min(b.cost, letterOverhead) // for the record that it is closed
	b.office.memory.Release(b.cost - kept)
	b.letters, b.cost, b.closed = nil, kept, true
	signal(b.arrived)
}

func (b *Mailbox) Close() error {
	b.office.mu.Lock()
	closed, gone := b.closed, maps.Clone(b.gone)
	b.shut()
	b.office.mu.Unlock()
	for to := 0; !closed && to < len(b.places); to++ {
		if to != b.rank && !gone[to] {
			_ = b.send(context.Background(), &protocol.Letter{Group: b.group, From: uint32(b.rank), To: uint32(to)}) // one that is lost knows
		}
	}
	return nil
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// A Quota bounds the memory of a router's mailboxes.
type Quota interface {
	// Reserve does not wait for memory, and reserves nothing if it fails.
	Reserve(bytes int) error
	Release(bytes int)
}

type unlimited struct{}

func (unlimited) Reserve(int) error { return nil }
func (unlimited) Release(int)       {}
