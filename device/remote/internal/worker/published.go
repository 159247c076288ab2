package worker

import (
	"context"
	"sync"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/tensor"
)

// A publishedStore holds the values that a worker's clients share by name. It is safe for concurrent use.
type publishedStore struct {
	memory *memoryQuota

	mu     sync.Mutex                // guards values
	values map[string]*tensor.Tensor // each is charged to the quota; it may be replaced, but is never changed
}

func publishedCost(name string, t *tensor.Tensor) int {
	return len(t.Bytes()) + len(name) + valueOverhead
}

func errNotPublished(name string) error {
	return tensor.Errorf(tensor.NotFound, "nothing is published as %.100q on this worker; publish it first", name)
}

func (s *publishedStore) get(name string) (*tensor.Tensor, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if t := s.values[name]; t != nil {
		return t, nil
	}
	return nil, errNotPublished(name)
}

// set leaves the old value if there is no memory for both.
func (s *publishedStore) set(name string, t *tensor.Tensor) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.memory.Reserve(publishedCost(name, t)); err != nil {
		return err
	}
	if old := s.values[name]; old != nil {
		s.memory.Release(publishedCost(name, old))
	}
	s.values[name] = t
	return nil
}

func (s *publishedStore) withdraw(name string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	t := s.values[name]
	if t == nil {
		return errNotPublished(name)
	}
	delete(s.values, name)
	s.memory.Release(publishedCost(name, t))
	return nil
}

// intercept runs the two ops for a worker's device.
func (s *publishedStore) intercept(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
	switch name := wire.Text(call.Op.Attrs.Text("name")); call.Op.Name {
	case wire.OpPublish:
		value, err := next(ctx, customdevice.Call{Method: customdevice.MethodDownload, Site: call.Site, Operands: call.Operands})
		if err != nil {
			return nil, err
		}
		return nil, s.set(name, value[0].(customdevice.Host).Tensor)
	case wire.OpPublished:
		t, err := s.get(name)
		if err == nil && !customdevice.TypeOf(t).Fits(call.Op.Results[0]) {
			err = tensor.Errorf(tensor.Aborted, "%.100q has just been published with another type; run the step again", name)
		}
		if err != nil {
			return nil, err
		}
		return next(ctx, customdevice.Call{Method: customdevice.MethodUpload, Site: call.Site, Operands: []customdevice.Buffer{customdevice.Host{Tensor: t}}})
	}
	return next(ctx, call)
}
