package mailbox

import (
	"cmp"
	"math"
	"slices"
	"sync"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/internal/invalid"
)

// A Router holds the mailboxes that one client's groups have in this process, and sorts arriving letters into them.
// It is safe for concurrent use, and none of its methods waits.
type Router struct {
	memory Quota

	// mu guards the fields below, and those of every mailbox. The quota is called under it; a Sender never is.
	mu        sync.Mutex
	mailboxes map[mailboxKey]*Mailbox // a closed one stays until its group is over, so that late letters are dropped
	latest    uint64                  // the group whose description gave the next two
	horizon   uint64                  // the groups before it are over,
	running   []uint64                // except for these, in ascending order
	lost      map[string]error        // by the identity of a place
}

type mailboxKey struct {
	group uint64
	rank  int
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

const (
	// letterOverhead is charged for each letter and each mailbox.
	letterOverhead = 512
	// spareMailboxes may be made when memory has run out, so that their steps can learn of that and fail alone.
	spareMailboxes = 4 * wire.MaxLanes
)

// NewRouter returns one that charges its letters to the quota, if that is not nil.
func NewRouter(memory Quota) *Router {
	if memory == nil {
		memory = unlimited{}
	}
	return &Router{memory: memory, mailboxes: map[mailboxKey]*Mailbox{}, lost: map[string]error{}}
}

// mailboxLocked finds or makes a mailbox. It returns nil for a group that is over.
func (r *Router) mailboxLocked(group uint64, rank int) (*Mailbox, error) {
	key := mailboxKey{group, rank}
	if r.mailboxes[key] != nil || r.isOverLocked(group) {
		return r.mailboxes[key], nil
	}
	b := &Mailbox{router: r, group: group, rank: rank, arrived: make(chan struct{}, 1), gone: map[int]bool{}, broken: map[string]error{}}
	switch err := r.memory.Reserve(letterOverhead); {
	case err == nil:
		b.cost = letterOverhead
	case len(r.mailboxes) >= spareMailboxes:
		return nil, err
	}
	r.mailboxes[key] = b
	return b, nil
}

func (r *Router) isOverLocked(group uint64) bool {
	_, running := slices.BinarySearch(r.running, group)
	return group < r.horizon && !running || group == math.MaxUint64
}

// IsOver reports whether a group has expired.
func (r *Router) IsOver(group uint64) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.isOverLocked(group)
}

// Deliver takes over a letter. One for which there is no memory fails its mailbox, and not the caller.
func (r *Router) Deliver(l *protocol.Letter) error {
	if len(l.GetData()) > collective.MaxMessage {
		return invalid.Argument("a letter has %d bytes, and may have %d", len(l.Data), collective.MaxMessage)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	b, err := r.mailboxLocked(l.GetGroup(), int(l.GetTo()))
	if b == nil || b.closed || b.overflow != nil {
		return err
	}
	b.overflow = r.memory.Reserve(cap(l.Data) + letterOverhead)
	if b.overflow == nil {
		b.letters = append(b.letters, l)
	}
	b.wake()
	return nil
}

// Open returns an endpoint of a group, given the identity of each endpoint's place. It charges the cost until the
// mailbox is closed.
func (r *Router) Open(group uint64, rank int, places []string, cost int, send Sender) (*Mailbox, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	b, err := r.mailboxLocked(group, rank)
	if b == nil || b.places != nil || b.closed {
		return nil, cmp.Or(err, invalid.Argument("end %d of group %d has been there already", rank, group))
	}
	if err := r.memory.Reserve(cost); err != nil {
		return nil, err
	}
	b.places, b.send = places, send
	b.cost += cost
	return b, nil
}

// Expire forgets the groups that were over when the client made the given one.
func (r *Router) Expire(description *protocol.Group) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if description.Id <= r.latest {
		return
	}
	r.latest, r.horizon, r.running = description.Id, min(max(description.Oldest, description.Horizon), description.Id), description.Running
	r.sweepLocked()
}

// Close forgets all groups.
func (r *Router) Close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.latest, r.horizon, r.running = math.MaxUint64, math.MaxUint64, nil
	r.sweepLocked()
}

// sweepLocked frees the mailboxes of the groups that are over.
func (r *Router) sweepLocked() {
	for key, b := range r.mailboxes {
		if r.isOverLocked(b.group) {
			b.closeLocked()
			r.memory.Release(b.cost)
			delete(r.mailboxes, key)
		}
	}
}

// MarkLost tells every member, now or later, that those at a place are out of reach. A nil cause takes that back.
func (r *Router) MarkLost(place string, cause error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if cause == nil {
		delete(r.lost, place)
		return
	}
	r.lost[place] = cause
	for _, b := range r.mailboxes {
		b.wake()
	}
}

// MarkLostForOpen is MarkLost for only the members that are there now, since the place may link up again.
func (r *Router) MarkLostForOpen(place string, cause error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, b := range r.mailboxes {
		if slices.Contains(b.places, place) {
			b.broken[place] = cause
			b.wake()
		}
	}
}
