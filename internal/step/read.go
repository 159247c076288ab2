package step

import (
	"context"
	"fmt"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/callsite"
	"github.com/lockstep/lockstep/internal/clone"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// Read waits for the value and returns a copy.
func (h Handle) Read(ctx context.Context) (t *tensor.Tensor, err error) {
	switch err := h.Err(); {
	case err != nil:
		return nil, err
	case ctx == nil:
		return nil, invalid.Argument("Read needs a context")
	case h.value.isTraced():
		return nil, h.value.step.reject(h.value.target, "Read", callsite.User(), errTracedRead)
	case h.Parts() > 1:
		return nil, h.errPerDevice()
	case h.Device() == nil:
		return clone.Tensor(h.value.buffer.(customdevice.Host).Tensor)
	}
	if st := h.value.step; !st.ended.Load() {
		defer context.AfterFunc(ctx, func() {
			st.control.Fail(tensor.Errorf(tensor.CodeOf(ctx.Err()), "reading a handle: %w", context.Cause(ctx)))
		})()
		return st.downloadWhole(h.value.target, h)
	}
	err = Run(ctx, h.Device(), Options{alone: !h.Sharded()}, func(s *Scope) (err error) {
		t, err = s.step.downloadWhole(s.target, h)
		return err
	})
	return t, err
}

func (st *step) downloadWhole(t *target, h Handle) (*tensor.Tensor, error) {
	if h.Sharded() {
		h = (&Scope{step: st}).wholeOf(h, callsite.User())
	}
	return st.download(t, h.value)
}

func (h Handle) errPerDevice() error {
	return invalid.Argument("the value is per-device, with a part on each of %d replicas; take them apart with parallel.Unpack, or join them with parallel.AllGather", h.Replicas())
}

func (st *step) download(t *target, v *value) (*tensor.Tensor, error) {
	line := callsite.User()
	st.mu.Lock()
	defer st.mu.Unlock()
	if err := st.usable(); err != nil {
		return nil, err
	}
	if !v.hold() {
		return nil, errReleased
	}
	defer v.drop()
	if err := st.restore(v); err != nil {
		return nil, err
	}
	result, err := t.whole.Download(st.ctx, *st.nextSite(t, line, false), v.buffer)
	err = st.rootCause(err)
	if err != nil {
		return nil, err
	}
	return result, nil
}

// View is Read for a caller that changes nothing, and holds the handle for as long as it uses the tensor. Where it can,
// it returns the device's own memory.
func (h Handle) View(ctx context.Context) (*tensor.Tensor, error) {
	if ctx != nil && ctx.Err() == nil {
		if t := h.InPlace(); t != nil {
			return t, nil
		}
	}
	return h.Read(ctx)
}

// InPlace returns the device's own memory, on the terms of View, or nil if the value would have to be copied.
func (h Handle) InPlace() *tensor.Tensor {
	complete := h.Err() == nil && h.Device() != nil && h.value.step.ended.Load()
	if !complete || h.Parts() != 1 || h.Sharded() {
		return nil
	}
	return driver.View(h.Device(), h.value.buffer)
}

// Inspect lends the finished value to a step of its own, so that printing can neither fail the handle's step nor
// appear on its tape. Of a sharded value it lends the parts.
func (h Handle) Inspect(look func(*Scope, Handle) error) error {
	if err := h.Err(); err != nil {
		return err
	}
	v := h.value
	if v.isTraced() {
		return fmt.Errorf("a traced %v", v.typ)
	}
	if !v.hold() {
		return errReleased
	}
	defer v.drop()
	if v.step != nil {
		if err := v.step.waitFor(v); err != nil {
			return err
		}
	}
	return RunAlone(context.Background(), h.Device(), func(s *Scope) error {
		lent := &value{step: s.step, target: s.target, buffer: v.buffer, typ: v.bufferType()}
		lent.references.Store(1)
		return look(s, Handle{lent})
	})
}

func (st *step) waitFor(v *value) error {
	st.mu.Lock()
	defer st.mu.Unlock()
	if st.ended.Load() {
		return nil
	}
	if st.gathersToRestore(v, map[*value]bool{}) { // printing is local
		return fmt.Errorf("a %v that follows from a sharded value, and is not gathered now", v.typ)
	}
	if err := st.restore(v); err != nil {
		return err
	}
	return st.fail(v.target.whole.Wait(st.ctx, v.target.site))
}
