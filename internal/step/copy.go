package step

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/callsite"
	"github.com/lockstep/lockstep/internal/digest"
	"github.com/lockstep/lockstep/tensor"
)

// Host returns a handle to a value, as ops.Const takes it, that is on no device yet. It is the operand of ops that
// distribute data, such as Shard. Any other op uploads it.
func (s *Scope) Host(data any) Handle {
	t, err := tensor.From(data)
	if err != nil {
		return s.Fail("Const", err)
	}
	v := &value{buffer: customdevice.Host{Tensor: t}, typ: customdevice.TypeOf(t)}
	v.references.Store(1)
	return Handle{v}
}

// Copy is ops.Copy.
func (s *Scope) Copy(x Handle) Handle {
	from, to := x.Device(), s.Device()
	switch {
	case x.Err() != nil || to == nil && from != nil || to == from && to != nil || !s.Valid():
		return s.apply(customdevice.OpAlias, nil, x)
	case from == nil:
		return s.constant(x.value.buffer.(customdevice.Host).Tensor)
	case x.Parts() > 1 && x.Parts() != customdevice.Replicas(to):
		return s.Fail(customdevice.OpTransfer, x.errPerDevice())
	}
	return s.apply(customdevice.OpTransfer, customdevice.Attrs{"mirror": x.Parts() == 1}, x)
}

// constant uploads a tensor, which observers see as a Const.
func (s *Scope) constant(t *tensor.Tensor) Handle {
	if s.target == nil {
		return s.Fail("Const", errNoDevice)
	}
	line := callsite.User()
	h, observers := s.upload(t, line)
	if len(observers) > 0 && h.Err() == nil {
		s.notify(observers, customdevice.OpConst, customdevice.Attrs{"value": t}, nil, []Handle{h}, line)
	}
	return h
}

func (s *Scope) upload(t *tensor.Tensor, line string) (Handle, []observer) {
	st := s.step
	st.mu.Lock()
	defer st.mu.Unlock()
	if err := st.usable(); err != nil {
		return s.failed(err), nil
	}
	b, err := s.target.whole.Upload(st.ctx, *st.nextSite(s.target, line, false), t)
	if err != nil {
		return s.failed(st.fail(err)), nil
	}
	h := s.adopt(b, customdevice.TypeOf(t), line)
	if s.target.joint != nil {
		h.value.lineage = digest.Tensor(t)
	}
	return h, st.observers
}
