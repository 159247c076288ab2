package worker

import (
	"context"
	"sync"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/tensor"
)

// A shelf holds a worker's published values.
type shelf struct {
	memory *budget
	mu     sync.Mutex
	values map[string]*tensor.Tensor
}

func (s *shelf) get(name string) (*tensor.Tensor, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if t := s.values[name]; t != nil {
		return t, nil
	}
	return nil, tensor.Errorf(tensor.NotFound, "nothing is published as %.100q on this worker; publish it first", name)
}

// set withdraws the name if t is nil.
func (s *shelf) set(name string, t *tensor.Tensor) error {
	cost := func(t *tensor.Tensor) int { return len(t.Bytes()) + len(name) + valueOverhead }
	s.mu.Lock()
	defer s.mu.Unlock()
	old := s.values[name]
	if t == nil {
		delete(s.values, name)
	} else if err := s.memory.Reserve(cost(t)); err != nil {
		return err
	} else {
		s.values[name] = t
	}
	if old != nil {
		s.memory.Release(cost(old))
	}
	return nil
}

// intercept runs the two ops for a worker's device.
func (s *shelf) intercept(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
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
