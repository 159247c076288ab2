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
// Those have to wait too, since they may free its operands or take its results.
type stall struct {
	lane     *workLane
	graph    uint64
	requests []*protocol.Request
	bytes    int
}

func (s *session) define(encoded *protocol.Graph) error {
	if len(s.graphs) >= wire.MaxGraphs || s.graphs[encoded.GetId()] != nil {
		return tensor.Errorf(tensor.ResourceExhausted, "a client may have %d graphs, each under an id of its own", wire.MaxGraphs)
	}
	d := &definition{owner: s}
	s.graphs[encoded.GetId()] = d
	switch err := s.cache.load(d, encoded); {
	case err == nil:
		s.cache.release(d)
	case !s.redefines || tensor.CodeOf(err) != tensor.ResourceExhausted: // otherwise each call tries again
		d.err = err
	}
	return nil
}

func (s *session) forget(graph uint64) {
	if d := s.graphs[graph]; d != nil {
		s.cache.forget(d)
		delete(s.graphs, graph)
	}
}

// take handles a request in its turn. It returns an error only if the client has broken the protocol.
func (s *session) take(request *protocol.Request) error {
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
		if l, graph := s.secureGraph(request); l != nil {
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

// secureGraph keeps the graph that a request calls until its lane has waited. If it has been dropped, it says which it is.
func (s *session) secureGraph(request *protocol.Request) (waiting *workLane, missing uint64) {
	call := request.GetExecute().GetAttrs()["graph"].GetGraph()
	d := s.graphs[call.GetGraph()]
	if call == nil || d == nil || d.err != nil {
		return nil, 0
	}
	l := s.lane(request.Lane)
	if l == nil || l.busy.Load() || l.failure() != nil || l.queued.graphs[d] != nil {
		return nil, 0
	}
	g := s.cache.use(d)
	if g == nil {
		return l, call.Graph
	}
	if l.queued.graphs == nil {
		l.queued.graphs = graphsInUse{}
	}
	l.queued.graphs[d] = g
	return nil, 0
}

func (s *session) redefine(encoded *protocol.Graph) error {
	if s.stall == nil || s.stall.graph != encoded.Id { // the call has failed without it
		return nil
	}
	d := s.graphs[encoded.Id]
	if err := s.cache.load(d, encoded); err != nil {
		return s.resume(err)
	}
	defer s.cache.release(d)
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
