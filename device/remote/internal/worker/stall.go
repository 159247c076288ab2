package worker

import (
	"google.golang.org/protobuf/proto"

	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/tensor"
)

// maxStalledBytes is several times what a client can have in flight when it hears that a graph is missing.
const maxStalledBytes = 4 * wire.MaxMessageBytes

// A stall is a call of a graph that the worker has dropped and asked for, and the requests that have come behind it.
// Those have to wait too, since they may free its operands or take its results. Only the session's goroutine uses it.
type stall struct {
	lane     *lane
	graph    uint64
	requests []*protocol.Request
	bytes    int
}

// dispatch handles a request in its turn. It returns an error only if the client has broken the protocol.
func (s *session) dispatch(request *protocol.Request) error {
	st := s.stall
	switch {
	case request.GetRedefine() != nil:
		return s.redefine(request.GetRedefine())
	case st == nil:
		return s.handleInTurn(request)
	case request.GetPing() != nil || request.GetLetter() != nil:
		return s.handle(request)
	}
	st.requests = append(st.requests, request)
	st.bytes += proto.Size(request) + valueOverhead
	if st.bytes > maxStalledBytes {
		return s.resume(tensor.Errorf(tensor.ResourceExhausted, "the worker dropped the graph for want of memory, and too much came before it was sent again; raise the worker's limit"))
	}
	return nil
}

// handleInTurn stalls at the first request that needs a missing graph.
func (s *session) handleInTurn(requests ...*protocol.Request) error {
	for i, request := range requests {
		if l, graph := s.pinGraph(request); l != nil {
			s.stall = &stall{lane: l, graph: graph, requests: append([]*protocol.Request(nil), requests[i:]...)}
			for _, waiting := range requests[i:] {
				s.stall.bytes += proto.Size(waiting) + valueOverhead
			}
			s.outbox.Put(&protocol.Reply{Lane: l.id, Missing: graph})
			return nil
		}
		if err := s.handle(request); err != nil {
			return err
		}
	}
	return nil
}

// redefine takes the graph that a stall waits for.
func (s *session) redefine(encoded *protocol.Graph) error {
	if s.stall == nil || s.stall.graph != encoded.Id { // the call has failed without it
		return nil
	}
	d := s.graphs[encoded.Id]
	if err := s.worker.cache.load(d, encoded); err != nil {
		return s.resume(err)
	}
	defer s.worker.cache.release(d)
	return s.resume(nil)
}

// resume ends the stall. A refusal fails the call that began it.
func (s *session) resume(refusal error) error {
	st := s.stall
	s.stall = nil
	if refusal != nil {
		site := st.lane.site
		site.Line = st.requests[0].Line
		st.lane.refuse(st.requests[0].GetExecute().GetOp(), &site, refusal)
	}
	return s.handleInTurn(st.requests...)
}
