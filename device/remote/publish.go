package remote

import (
	"cmp"
	"context"
	"sync"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

const (
	opPublish   = "remote.Publish"
	opPublished = "remote.Published"
)

func init() {
	name := map[string]customdevice.AttrKind{"name": customdevice.AttrString}
	typed := map[string]customdevice.AttrKind{"name": customdevice.AttrString, "dtype": customdevice.AttrDType, "shape": customdevice.AttrInts}
	// Registering fails only if a name is taken, and using the ops then says that they differ.
	_ = customdevice.Register(customdevice.OpDef{
		Name: opPublish, Doc: "Keeps a on the worker under the name, for any client. It has no result.", Operands: 1, Attrs: name,
		Shape: func(customdevice.Attrs, []customdevice.Type) ([]customdevice.Type, error) { return nil, nil },
	})
	_ = customdevice.Register(customdevice.OpDef{
		Name: opPublished, Doc: "What the worker keeps under the name, which has the given type.", Attrs: typed,
		Shape: func(attrs customdevice.Attrs, _ []customdevice.Type) ([]customdevice.Type, error) {
			return []customdevice.Type{customdevice.NewType(attrs.DType("dtype"), attrs.Ints("shape"))}, nil
		},
	})
}

var errNotRemote = invalid.Argument("the device is not a worker's; get one from a remote.Cluster")

// Publish keeps a copy of x under a name on the worker of the scope's device, where any of its clients can read it. That
// is the only way in which clients see each other's values. It stays until it is replaced or withdrawn.
func Publish(s *ops.Scope, name string, x ops.Handle) {
	if _, ok := customdevice.Find[*device](cmp.Or(s.Device(), x.Device())); !ok {
		s.Fail(opPublish, errNotRemote)
	}
	ops.ApplyN(s, 0, opPublish, customdevice.Attrs{"name": name}, x)
}

// Published returns the value that an earlier step has published on the worker of the scope's device.
func Published(s *ops.Scope, name string) ops.Handle {
	reply, err := askWorker(s.Context(), s.Device(), &protocol.Request{Kind: &protocol.Request_Describe{Describe: asText(name)}})
	var t customdevice.Type
	if err == nil {
		t, err = decodeType(reply.Type, 1)
	}
	if err != nil {
		return s.Fail(opPublished, err)
	}
	return ops.Apply(s, opPublished, customdevice.Attrs{"name": name, "dtype": t.DType, "shape": []int(t.Shape())})
}

// Withdraw frees what is published under a name on the device's worker.
func Withdraw(ctx context.Context, device customdevice.Device, name string) error {
	_, err := askWorker(cmp.Or(ctx, context.Background()), device, &protocol.Request{Kind: &protocol.Request_Withdraw{Withdraw: asText(name)}})
	return err
}

func askWorker(ctx context.Context, on customdevice.Device, request *protocol.Request) (*protocol.Reply, error) {
	d, ok := customdevice.Find[*device](on)
	if !ok {
		return nil, errNotRemote
	}
	reply, err := d.home.Load().ask(ctx, request, nil)
	if err != nil {
		return nil, err
	}
	return reply, decodeFailure(reply.Failure, d.Name(), nil)
}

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
	} else if err := s.memory.take(cost(t)); err != nil {
		return err
	} else {
		s.values[name] = t
	}
	if old != nil {
		s.memory.give(cost(old))
	}
	return nil
}

// intercept runs the two ops for a worker's device.
func (s *shelf) intercept(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
	switch name := asText(call.Op.Attrs.Text("name")); call.Op.Name {
	case opPublish:
		value, err := next(ctx, customdevice.Call{Method: customdevice.MethodDownload, Site: call.Site, Operands: call.Operands})
		if err != nil {
			return nil, err
		}
		return nil, s.set(name, value[0].(customdevice.Host).Tensor)
	case opPublished:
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
