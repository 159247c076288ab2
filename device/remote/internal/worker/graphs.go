package worker

import (
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/tensor"
)

// define takes a graph under the client's id for it. If the graph is refused, its calls fail.
func (s *session) define(encoded *protocol.Graph) error {
	if len(s.graphs) >= wire.MaxGraphs || s.graphs[encoded.GetId()] != nil {
		return tensor.Errorf(tensor.ResourceExhausted, "a client may have %d graphs, each under an id of its own", wire.MaxGraphs)
	}
	d := &graphEntry{owner: s}
	s.graphs[encoded.GetId()] = d
	switch err := s.worker.cache.load(d, encoded); {
	case err == nil:
		s.worker.cache.release(d)
	case !s.redefines || tensor.CodeOf(err) != tensor.ResourceExhausted: // otherwise each call tries again
		d.err = err
	}
	return nil
}

func (s *session) forget(graph uint64) {
	if d := s.graphs[graph]; d != nil {
		s.worker.cache.forget(d)
		delete(s.graphs, graph)
	}
}

// pinGraph keeps the graph that a request calls until its lane has waited. If it has been dropped, it says which it is.
func (s *session) pinGraph(request *protocol.Request) (waiting *lane, missing uint64) {
	call := request.GetExecute().GetAttrs()["graph"].GetGraph()
	d := s.graphs[call.GetGraph()]
	if call == nil || d == nil || d.err != nil {
		return nil, 0
	}
	l := s.lane(request.Lane)
	if l == nil || l.busy.Load() || l.failure() != nil || l.pinned.graphs[d] != nil {
		return nil, 0
	}
	g := s.worker.cache.use(d)
	if g == nil {
		return l, call.Graph
	}
	if l.pinned.graphs == nil {
		l.pinned.graphs = map[*graphEntry]*loadedGraph{}
	}
	l.pinned.graphs[d] = g
	return nil, 0
}
