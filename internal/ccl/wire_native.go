package ccl

import (
	"cmp"
	"context"
	"slices"

	"github.com/lockstep/lockstep/internal/guard"
)

// isNative reports whether the transport's own all-reduce takes an operand.
func (w *wireLink) isNative(o operand) bool {
	e, asked := w.endpoint, w.requests[0]
	return e.native != nil && asked.Kind == AllReduce && o.size() > 0 &&
		len(w.membership.ranks) == e.transport.Size() && e.size == e.transport.Size() && e.native.Reduces(o.dtype, asked.Reduction)
}

// reduceNatively gives the transport's all-reduce the operands that it takes, and returns the others.
func (w *wireLink) reduceNatively(operands []operand) []operand {
	if w.endpoint.native == nil {
		return operands
	}
	for _, o := range operands {
		if w.err == nil && w.isNative(o) {
			w.awaitNative(o)
		}
	}
	return slices.DeleteFunc(slices.Clone(operands), w.isNative)
}

// awaitNative goes on listening for the others' failures, of which the transport's all-reduce knows nothing.
func (w *wireLink) awaitNative(o operand) {
	ctx, cancel := context.WithCancel(w.ctx)
	defer cancel()
	key := uint64(w.membership.id.derive(AllReduce, w.round, uint64(w.endpoint.world)))
	done, err := make(chan struct{}), guard.ErrGoexit
	go func() {
		defer close(done)
		defer guard.Recover(&err)
		err = w.endpoint.native.AllReduce(ctx, key, o.outputs[0], o.inputs[0], o.dtype, w.requests[0].Reduction)
	}()
	w.await(nobody, nil, done)
	cancel()
	<-done
	w.err = cmp.Or(w.err, err)
}
