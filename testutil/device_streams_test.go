package testutil_test

import (
	"context"
	"sync"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

// An event is closed once some work has finished.
type event = chan struct{}

// await gives up with the step, since a peer may then never do its part.
func await(site customdevice.Site, e event) {
	select {
	case <-e:
	case <-site.Step.Context().Done():
	}
}

// A block is device memory. Its lock makes an access that comes too soon a wrong value, and not a data race.
type block struct {
	mu       sync.Mutex
	contents *tensor.Tensor
}

func (b *block) load() *tensor.Tensor {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.contents
}

func (b *block) store(t *tensor.Tensor) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.contents = t
}

// An allocation is a card's buffer.
type allocation struct {
	*block
	typ     customdevice.Type
	stream  *stream
	written event // set before its call returns
	pinned  bool  // a peer may use the block, so it is never recycled; guarded by the card's mu
}

func (a *allocation) Type() customdevice.Type { return a.typ }

// A stream runs one lane's work in order.
type stream struct {
	// These are the lane's, whose calls never overlap.
	tail        event   // of the latest work
	collectives []event // which another stream may be running

	// Later work is queued behind a freed block's last use, so it can have the block at once. The card's mu guards the
	// map, which is nil once the stream has ended.
	free map[string][]*block // by type
}

func (s *stream) enqueue(work func()) event {
	previous, done := s.tail, make(event)
	s.tail = done
	go func() {
		defer close(done)
		<-previous
		work()
	}()
	return done
}

// A card is a device like a GPU: it queues work on streams, and recycles memory without clearing it. Without a
// latency, it is only as slow as its arithmetic.
type card struct {
	customdevice.Base
	link *interconnect

	mu      sync.Mutex
	streams map[uint64]*stream  // by lane
	spare   map[string][]*block // what the last stream to end left for the next
}

func (*card) Name() customdevice.Name   { return customdevice.LocalName("CARD", 0) }
func (*card) Queues() bool              { return true }
func (*card) CollectiveLibrary() string { return "interconnect" }

func (c *card) streamAt(site customdevice.Site) *stream {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := c.streams[site.Lane]
	if s == nil {
		s = &stream{tail: make(event), free: c.spare}
		close(s.tail)
		c.streams[site.Lane] = s
		c.spare = map[string][]*block{}
	}
	return s
}

func blank(t customdevice.Type) *tensor.Tensor {
	return kit.Must(tensor.Zeros(t.DType, t.Shape()...))
}

func (c *card) allocate(s *stream, t customdevice.Type) *allocation {
	c.mu.Lock()
	defer c.mu.Unlock()
	a := &allocation{typ: t, stream: s}
	key := t.String()
	if free := s.free[key]; len(free) > 0 {
		a.block = free[len(free)-1]
		s.free[key] = free[:len(free)-1]
	} else {
		a.block = &block{contents: blank(t)}
	}
	return a
}

func (c *card) pin(allocations []*allocation) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, a := range allocations {
		a.pinned = true
	}
}

func (c *card) Free(b customdevice.Buffer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if a := b.(*allocation); !a.pinned && a.stream.free != nil {
		key := a.typ.String()
		a.stream.free[key] = append(a.stream.free[key], a.block)
	}
}

func (c *card) Upload(_ context.Context, site customdevice.Site, t *tensor.Tensor) (customdevice.Buffer, error) {
	s := c.streamAt(site)
	a := c.allocate(s, customdevice.TypeOf(t))
	staged := t.Clone()
	a.written = s.enqueue(func() { a.store(staged) })
	return a, nil
}

func (c *card) Download(_ context.Context, site customdevice.Site, b customdevice.Buffer) (*tensor.Tensor, error) {
	a := b.(*allocation)
	await(site, a.written)
	return a.load().Clone(), site.Step.Err()
}

func (c *card) Execute(ctx context.Context, site customdevice.Site, op customdevice.Op, operands buffers) (buffers, error) {
	switch op.Name {
	case "MatMul", "Add", "Neg":
		return c.launch(site, op, allocations(operands))
	case c.link.op:
		return c.link.join(ctx, c, site, op, allocations(operands))
	}
	return nil, customdevice.ErrDeclined
}

func allocations(operands buffers) (all []*allocation) {
	for _, b := range operands {
		all = append(all, b.(*allocation))
	}
	return all
}

func (c *card) launch(site customdevice.Site, op customdevice.Op, operands []*allocation) (buffers, error) {
	def, err := customdevice.LookupOp(op.Name)
	if err != nil {
		return nil, err
	}
	s := c.streamAt(site)
	result := c.allocate(s, op.Results[0])
	result.written = s.enqueue(func() {
		time.Sleep(c.link.latency)
		var in []*tensor.Tensor
		for _, a := range operands {
			if c.link.flaw != usesResultsEarly {
				await(site, a.written)
			}
			in = append(in, a.load())
		}
		out := blank(result.typ)
		site.Step.Fail(def.Kernel(context.Background(), site, op.Attrs, in, []*tensor.Tensor{out}))
		result.store(out)
	})
	return buffers{result}, nil
}

func (c *card) Wait(_ context.Context, site customdevice.Site) error {
	s := c.streamAt(site)
	<-s.tail
	for _, done := range s.collectives {
		await(site, done)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.streams, site.Lane)
	c.spare, s.free = s.free, nil
	return site.Step.Err()
}
