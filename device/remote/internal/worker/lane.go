package worker

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"google.golang.org/protobuf/proto"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/internal/foreign"
	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// maxRefused bounds the lanes beyond the limit that a client has yet to end.
const maxRefused = 1 << 18

// A workLane is one of a client's lanes, on the worker.
type workLane struct {
	session *session
	id      uint64
	device  *customdevice.Async
	ctx     context.Context
	site    customdevice.Site
	member  *collective.Comm
	upload  *upload // whose chunks are coming
	ops     int     // since it last waited
	cost    int
	queued  backlog
	calls   sync.WaitGroup
	busy    atomic.Bool // in a call that waits
	over    atomic.Bool
}

// A value is a client's buffer. The session's mutex guards its count of holders.
type value struct {
	buffer  customdevice.Buffer // nil if the call that should have made it failed
	lane    *workLane           // that made it
	cost    int
	holders int
}

// A backlog is what a lane's queue may hold on to, which counts until the lane has waited.
type backlog struct {
	uploads []*value
	graphs  graphsInUse
	bytes   int // of requests
}

type graphsInUse map[*definition]*loadedGraph

type upload struct {
	site   customdevice.Site
	into   *value
	tensor *tensor.Tensor
	rest   []byte
}

func (s *session) open(id uint64, open *protocol.Open) error {
	if int(open.GetDevice()) >= len(s.devices) || open.GetReplica() >= open.GetReplicas() || open.Replicas > wire.MaxReplicas {
		return invalid.Argument("a lane needs one of the %d devices, and one of at most %d replicas", len(s.devices), wire.MaxReplicas)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.lanes[id] != nil || s.refused[id]:
		return invalid.Argument("lane %d is open already", id)
	case len(s.refused) >= maxRefused:
		return wire.ErrTooManyLanes
	case len(s.lanes) >= wire.MaxLanes:
		s.refused[id] = true
		s.outbox.Put(&protocol.Reply{Lane: id, Failure: wire.EncodeFailure(wire.ErrTooManyLanes)})
		return nil
	}
	ctx, step := customdevice.NewStep(s.ctx)
	l := &workLane{session: s, id: id, device: s.devices[open.Device], ctx: ctx, site: step.NewLane()}
	l.site.Replica, l.site.Replicas, s.lanes[id] = int(open.Replica), int(open.Replicas), l
	context.AfterFunc(ctx, func() {
		if !l.over.Load() {
			s.outbox.Put(&protocol.Reply{Lane: id, Failure: wire.EncodeFailure(step.Err())})
		}
	})
	if err := s.memory.Reserve(laneOverhead); err != nil {
		l.refuse("Execute", &l.site, err)
	} else {
		l.cost = laneOverhead
	}
	return nil
}

// lane returns nil unless it is open.
func (s *session) lane(id uint64) *workLane {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lanes[id]
}

func (s *session) onLane(request *protocol.Request) error {
	l := s.lane(request.GetLane())
	if request.GetCancel() != nil {
		if l != nil {
			l.site.Step.Fail(tensor.Errorf(tensor.Canceled, "the client has cancelled the step"))
		}
		return nil
	}
	if s.refused[request.GetLane()] {
		s.onRefusedLane(request)
		return nil
	}
	if l == nil || l.busy.Load() {
		return invalid.Argument("lane %d is not open, or is waiting", request.GetLane())
	}
	site := l.site
	site.Index, site.Line, site.Inferred = int(request.Index), request.Line, request.Inferred
	if chunk := request.GetChunk(); chunk != nil {
		return l.takeChunk(chunk.Data)
	}
	l.dropUpload()
	if l.ops++; l.ops > 2*wire.WindowOps {
		return tensor.Errorf(tensor.ResourceExhausted, "a lane may run %d calls ahead", 2*wire.WindowOps)
	}
	if size := proto.Size(request); s.memory.Reserve(size) == nil {
		l.queued.bytes += size
	} else {
		l.refuse("Execute", &site, s.memory.exhausted(size))
	}
	switch kind := request.Kind.(type) {
	case *protocol.Request_Join:
		return l.join(kind.Join)
	case *protocol.Request_Upload:
		return l.beginUpload(site, kind.Upload)
	case *protocol.Request_Execute:
		return l.execute(site, kind.Execute)
	case *protocol.Request_Download:
		v, err := l.hold(kind.Download)
		l.answer(request.Ticket, func() error {
			if err != nil {
				return cmp.Or(l.flush(), err)
			}
			defer s.release(v)
			if err := l.flush(); err != nil {
				return err
			}
			return l.download(site, request.Ticket, v)
		})
	case *protocol.Request_Flush:
		l.answer(request.Ticket, l.flush)
	case *protocol.Request_Wait:
		l.answer(request.Ticket, l.finish)
	default:
		return invalid.Argument("the request is of no kind that this worker knows")
	}
	return nil
}

// onRefusedLane drops what the client has sent before it heard of the refusal, and fails the calls that wait.
func (s *session) onRefusedLane(request *protocol.Request) {
	if request.GetWait() != nil {
		delete(s.refused, request.Lane)
	}
	if request.Ticket != 0 {
		s.outbox.Put(&protocol.Reply{Ticket: request.Ticket, Failure: wire.EncodeFailure(wire.ErrTooManyLanes)})
	}
}

// refuse fails the lane as a queued call would.
func (l *workLane) refuse(call string, site *customdevice.Site, err error) {
	l.site.Step.Fail(&customdevice.CallError{Call: call[:min(len(call), 100)], Line: site.Line, Err: err})
}

// answer makes a call that waits, on a goroutine of its own.
func (l *workLane) answer(ticket uint64, call func() error) {
	l.ops = 0
	l.busy.Store(true)
	l.calls.Go(func() {
		err := guard.ErrGoexit
		defer func() {
			l.busy.Store(l.over.Load())
			l.session.outbox.Put(&protocol.Reply{Ticket: ticket, Failure: wire.EncodeFailure(err)})
		}()
		defer guard.Recover(&err)
		err = call()
		err = cmp.Or(l.failure(), err)
	})
}

func (l *workLane) failure() error {
	if l.over.Load() {
		return nil
	}
	return l.site.Step.Err()
}

func (l *workLane) flush() error {
	err := l.device.Wait(l.ctx, l.site)
	for _, v := range l.queued.uploads {
		l.session.release(v)
	}
	for d := range l.queued.graphs {
		l.session.cache.release(d)
	}
	l.session.memory.Release(l.queued.bytes)
	l.queued = backlog{}
	return err
}

// finish ends the lane, once.
func (l *workLane) finish() error {
	if l.over.Load() {
		return nil
	}
	l.dropUpload()
	err := l.flush()
	err = cmp.Or(l.failure(), err)
	l.member.Leave(err)
	s := l.session
	s.memory.Release(l.cost)
	l.over.Store(true)
	l.site.Step.End()
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.lanes, l.id)
	return err
}

// declare enters new values, even if they cannot be made, since the client will free them.
func (l *workLane) declare(declared ...*protocol.Value) (values []*value, types []customdevice.Type, refusal, err error) {
	s := l.session
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, d := range declared {
		if s.values[d.GetId()] != nil {
			return nil, nil, nil, invalid.Argument("value %d exists already", d.GetId())
		}
		if err := s.memory.Reserve(valueOverhead); err != nil {
			return nil, nil, err, nil // freeing what is not there does nothing
		}
		v := &value{lane: l, cost: valueOverhead, holders: 1}
		s.values[d.GetId()], values = v, append(values, v)
		t, err := wire.DecodeType(d.GetType(), 1)
		if refusal = cmp.Or(refusal, err, l.failure()); refusal == nil {
			if refusal = s.memory.Reserve(wire.SizeOf(t)); refusal == nil {
				v.cost += wire.SizeOf(t)
			}
		}
		types = append(types, t)
	}
	return values, types, cmp.Or(refusal, l.failure()), nil
}

// hold returns a value that the lane may use, for the caller to release.
func (l *workLane) hold(id uint64) (*value, error) {
	l.session.mu.Lock()
	defer l.session.mu.Unlock()
	v := l.session.values[id]
	switch {
	case v == nil || v.buffer == nil:
		return nil, tensor.Errorf(tensor.FailedPrecondition, "the client has no value %d here", id)
	case v.lane != l && !v.lane.over.Load() || v.lane.device != l.device:
		return nil, invalid.Argument("value %d belongs to another device, or to another lane that is still open", id)
	}
	v.holders++
	return v, nil
}

func (s *session) free(id uint64) {
	s.mu.Lock()
	v := s.values[id]
	delete(s.values, id)
	s.mu.Unlock()
	if v != nil {
		s.release(v)
	}
}

func (s *session) release(v *value) {
	s.mu.Lock()
	v.holders--
	last := v.holders == 0
	s.mu.Unlock()
	if !last {
		return
	}
	if v.buffer != nil {
		v.lane.device.Free(v.buffer)
	}
	s.memory.Release(v.cost)
}

func (l *workLane) beginUpload(site customdevice.Site, declared *protocol.Value) error {
	values, types, refusal, err := l.declare(declared)
	var t *tensor.Tensor
	if err == nil && refusal == nil {
		t, refusal = tensor.Zeros(types[0].DType, types[0].Shape()...)
	}
	if err != nil || refusal != nil {
		l.refuse("Upload", &site, cmp.Or(err, refusal))
		return err
	}
	l.session.mu.Lock()
	values[0].holders++
	l.session.mu.Unlock()
	l.upload = &upload{site, values[0], t, t.Bytes()}
	return l.takeChunk(nil)
}

func (l *workLane) takeChunk(data []byte) error {
	u := l.upload
	if u == nil && l.failure() != nil {
		return nil
	}
	if u == nil || len(data) > len(u.rest) {
		return invalid.Argument("a chunk goes past its upload")
	}
	if u.rest = u.rest[copy(u.rest, data):]; len(u.rest) > 0 {
		return nil
	}
	b, err := l.device.Upload(l.ctx, u.site, foreign.Settle(u.tensor))
	if err != nil {
		l.refuse("Upload", &u.site, err)
	}
	u.into.buffer, l.upload, l.queued.uploads = b, nil, append(l.queued.uploads, u.into)
	return nil
}

func (l *workLane) dropUpload() {
	if l.upload != nil {
		l.session.release(l.upload.into)
		l.upload = nil
	}
}

func (l *workLane) download(site customdevice.Site, ticket uint64, v *value) error {
	s := l.session
	t, err := l.device.Download(l.ctx, site, v.buffer)
	if err != nil {
		return err
	}
	for chunk := range slices.Chunk(t.Bytes(), wire.ChunkBytes) {
		if !s.outbox.WaitForRoom(l.ctx.Done(), nil) {
			return l.ctx.Err()
		}
		s.outbox.Put(&protocol.Reply{Ticket: ticket, Chunk: chunk})
	}
	return nil
}

func (l *workLane) execute(site customdevice.Site, request *protocol.Execute) error {
	results, types, refusal, err := l.declare(request.GetResults()...)
	if err != nil {
		return err
	}
	operands := make([]customdevice.Buffer, 0, len(request.GetOperands()))
	for i := 0; refusal == nil && i < len(request.GetOperands()); i++ {
		var v *value
		if v, refusal = l.hold(request.Operands[i]); refusal == nil {
			defer l.session.release(v)
			operands = append(operands, v.buffer)
		}
	}
	var op customdevice.Op
	var buffers []customdevice.Buffer
	if refusal == nil {
		op, refusal = l.checkedOp(&site, request, operands, types)
	}
	if refusal == nil {
		buffers, refusal = l.device.Execute(l.ctx, site, op, operands)
	}
	if refusal != nil {
		l.refuse(request.GetOp(), &site, refusal)
	}
	for i, b := range buffers {
		results[i].buffer = b
	}
	return nil
}
