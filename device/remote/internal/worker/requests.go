package worker

import (
	"google.golang.org/protobuf/proto"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// handle returns an error only if the client has broken the protocol. A call that cannot be made fails its lane.
func (s *session) handle(request *protocol.Request) error {
	reply := &protocol.Reply{Ticket: request.GetTicket()}
	switch kind := request.GetKind().(type) {
	case *protocol.Request_Open:
		return s.openLane(request.Lane, kind.Open)
	case *protocol.Request_Free:
		s.free(kind.Free)
		return nil
	case *protocol.Request_Define:
		return s.define(kind.Define)
	case *protocol.Request_Forget:
		s.forget(kind.Forget)
		return nil
	case *protocol.Request_Letter:
		return s.router.Deliver(kind.Letter)
	case *protocol.Request_Ping:
	case *protocol.Request_Describe:
		t, err := s.worker.published.get(kind.Describe)
		reply.Type, reply.Failure = wire.EncodeType(customdevice.TypeOf(t), 1), wire.EncodeFailure(err)
	case *protocol.Request_Withdraw:
		reply.Failure = wire.EncodeFailure(s.worker.published.withdraw(kind.Withdraw))
	default:
		return s.handleOnLane(request)
	}
	s.outbox.Put(reply)
	return nil
}

// handleOnLane returns an error only if the client has broken the protocol.
func (s *session) handleOnLane(request *protocol.Request) error {
	l := s.lane(request.GetLane())
	if request.GetCancel() != nil {
		if l != nil {
			l.site.Step.Fail(tensor.Errorf(tensor.Canceled, "the client has cancelled the step"))
		}
		return nil
	}
	if s.refused[request.GetLane()] {
		s.handleOnRefusedLane(request)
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
	l.ahead++
	if l.ahead > maxCallsAhead {
		return tensor.Errorf(tensor.ResourceExhausted, "a lane may run %d calls ahead", maxCallsAhead)
	}
	size := proto.Size(request)
	if err := s.worker.memory.Reserve(size); err != nil {
		l.refuse("Execute", &site, err)
	} else {
		l.pinned.bytes += size
	}
	switch kind := request.Kind.(type) {
	case *protocol.Request_Join:
		return l.join(kind.Join)
	case *protocol.Request_Upload:
		return l.beginUpload(site, kind.Upload)
	case *protocol.Request_Execute:
		return l.execute(site, kind.Execute)
	case *protocol.Request_Download:
		l.download(site, request.Ticket, kind.Download)
	case *protocol.Request_Flush:
		l.answer(request.Ticket, l.flush)
	case *protocol.Request_Wait:
		l.answer(request.Ticket, l.finish)
	default:
		return invalid.Argument("the request is of no kind that this worker knows")
	}
	return nil
}

// handleOnRefusedLane drops what the client has sent before it heard of the refusal, and fails the calls that wait.
func (s *session) handleOnRefusedLane(request *protocol.Request) {
	if request.GetWait() != nil {
		delete(s.refused, request.Lane)
	}
	if request.Ticket != 0 {
		s.outbox.Put(&protocol.Reply{Ticket: request.Ticket, Failure: wire.EncodeFailure(wire.ErrTooManyLanes)})
	}
}
