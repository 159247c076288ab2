package ops

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/callsite"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/digest"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/staging"
	"github.com/lockstep/lockstep/tensor"
)

type attrs = customdevice.Attrs

// Apply runs the op of the given name, which has one result. It is how ops from [customdevice.Register] are called.
func Apply(s *Scope, name string, attrs customdevice.Attrs, operands ...Handle) Handle {
	return apply(s, name, attrs.Clone(), operands...)
}

// ApplyN is [Apply] for an op with n results. It returns n handles even if it fails.
func ApplyN(s *Scope, n int, name string, attrs customdevice.Attrs, operands ...Handle) []Handle {
	results := make([]Handle, max(n, 0))
	s.issue(results, name, attrs.Clone(), operands)
	return results
}

// apply takes over attrs.
func apply(s *Scope, name string, attrs attrs, operands ...Handle) Handle {
	var result [1]Handle
	s.issue(result[:], name, attrs, operands)
	return result[0]
}

func (s *Scope) issue(results []Handle, name string, attrs attrs, operands []Handle) {
	if err := s.tryIssue(results, name, attrs, operands); err != nil {
		for i := range results {
			results[i] = s.failed(err)
		}
	}
}

func (s *Scope) tryIssue(results []Handle, name string, attrs attrs, operands []Handle) error {
	if err := s.Err(); err != nil {
		return err
	}
	st, line := s.step, callsite.User()
	name, revised := catalog.Revise(name, ir.Attrs(attrs))
	attrs = customdevice.Attrs(revised)
	def, err := customdevice.LookupOp(name)
	if err == nil {
		err = st.checkOperands(operands)
	}
	inferred := s.target == nil
	if err == nil && inferred {
		s, err = s.placed(operands)
	}
	if err == nil && st.stage != nil && (def.Foreign || name == customdevice.OpUnpack || name == customdevice.OpUnwrap) {
		err = staging.ErrShard
	}
	if err == nil && !def.Foreign {
		operands, err = s.brought(operands)
	}
	if err != nil {
		return st.reject(s.target, name, line, err)
	}
	observers, err := s.execute(def, attrs, operands, results, line, inferred)
	if err == nil && len(observers) > 0 {
		in, out := append([]Handle(nil), operands...), append([]Handle(nil), results...)
		for _, o := range observers {
			o.notify(name, attrs, in, out, line)
		}
	}
	return err
}

// reject fails the step with an error that no device has seen, and returns the step's first failure.
func (st *step) reject(t *target, name, line string, cause error) error {
	err := &customdevice.CallError{Call: name, Line: line, Err: cause}
	if t != nil {
		err.Device = t.device.Name()
	}
	st.control.Fail(err)
	return st.usable()
}

// fail fails the step with a device's error, and returns the root cause.
func (st *step) fail(err error) error {
	err = st.rootCause(err)
	st.control.Fail(err)
	return err
}

func (s *Scope) failed(err error) Handle {
	v := &value{err: err}
	if s != nil {
		v.target = s.target
	}
	return Handle{v}
}

func (st *step) checkOperands(operands []Handle) error {
	for _, h := range operands {
		if err := h.Err(); err != nil {
			return err
		}
		switch owner := h.value.step; {
		case owner == st || owner == nil:
		case owner.stage != nil:
			return errTracedOutside
		case !owner.ended.Load() && (st.stage == nil || owner != st.stage.caller):
			return tensor.Errorf(tensor.FailedPrecondition, "a handle belongs to another step that is still running; Keep it, and use it once that Run has returned")
		}
	}
	return nil
}

// placed returns the scope of the device that holds the operands.
func (s *Scope) placed(operands []Handle) (*Scope, error) {
	var device customdevice.Device
	for _, h := range operands {
		switch other := h.Device(); {
		case device == nil:
			device = other
		case other != nil && other != device:
			return s, invalid.Argument("the operands are on %v and %v, and the scope has no device; choose one with Scope.On", device.Name(), other.Name())
		}
	}
	if device == nil {
		return s, errNoDevice
	}
	return s.On(device), nil
}

var errNoDevice = invalid.Argument("neither the scope nor an operand has a device; choose one with Scope.On")

// brought returns the operands as handles of the scope's device.
func (s *Scope) brought(operands []Handle) ([]Handle, error) {
	var local []Handle
	for i, h := range operands {
		from := h.Device()
		switch {
		case from == s.target.device:
			continue
		case from != nil && s.target.parallel:
			return nil, invalid.Argument("operand %d is on %v, not on this parallel device; bring it there with parallel.Replicate, parallel.Shard or parallel.Pack", i, from.Name())
		case from != nil && s.step.refuseCopies:
			return nil, invalid.Argument("operand %d is on %v, and the step refuses implicit copies; use ops.Copy", i, from.Name())
		case local == nil:
			local = append(local, operands...)
		}
		local[i] = Copy(s, h)
	}
	if local == nil {
		return operands, nil
	}
	return local, s.Err()
}

// execute checks an op and sends it to the device. It returns who is to be told of it.
func (s *Scope) execute(def *customdevice.OpDef, attrs attrs, operands, results []Handle, line string, inferred bool) ([]observer, error) {
	st, t := s.step, s.target
	st.mu.Lock()
	defer st.mu.Unlock()
	if err := st.usable(); err != nil {
		return nil, err
	}
	st.types, st.buffers = st.types[:0], st.buffers[:0]
	defer func() {
		for _, h := range operands[:len(st.buffers)] {
			if h.value.step != st {
				h.value.drop()
			}
		}
		clear(st.buffers)
	}()
	for _, h := range operands {
		// The mutex keeps the step's own values from being released.
		if v := h.value; v.step == st && v.released.Load() || v.step != st && !v.hold() {
			return nil, st.reject(t, def.Name, line, errReleased)
		}
		st.types, st.buffers = append(st.types, h.value.typ), append(st.buffers, st.bufferOf(h))
	}
	types, err := def.Infer(attrs, st.types, t.site.Replicas)
	if err == nil && len(types) != len(results) {
		err = invalid.Argument("the op has %d results, not %d; ask for them with ops.ApplyN", len(types), len(results))
	}
	if err != nil {
		return nil, st.reject(t, def.Name, line, err)
	}
	if def.Foreign {
		if err := st.markForeign(operands); err != nil {
			return nil, st.fail(err)
		}
	}
	site := st.nextSite(t, line)
	site.Inferred = inferred
	op := customdevice.Op{Name: def.Name, Attrs: attrs, Results: types}
	buffers, err := t.whole.Execute(st.ctx, site, op, st.buffers)
	if err != nil {
		return nil, st.fail(err)
	}
	for i, b := range buffers {
		results[i] = s.adopt(b, types[i], line)
	}
	if t.joint != nil {
		t.joint.derive(def, op, operands, results)
	}
	return st.observers, nil
}

// markForeign completes the operands in st.buffers, and says whose they are.
func (st *step) markForeign(operands []Handle) error {
	for i, h := range operands {
		from := h.value.target
		if from == nil {
			continue
		}
		if h.value.step == st {
			if err := from.whole.Wait(st.ctx, from.site); err != nil {
				return err
			}
		}
		st.buffers[i] = customdevice.Foreign{Device: from.device, Buffer: st.buffers[i]}
	}
	return nil
}

// adopt makes a handle that the step will release. It needs the mutex.
func (s *Scope) adopt(b customdevice.Buffer, typ customdevice.Type, line string) Handle {
	st, t := s.step, s.target
	if foreign, ok := b.(customdevice.Foreign); ok {
		owner, err := st.targetFor(foreign.Device)
		if err != nil {
			return Handle{&value{err: st.reject(t, "Execute", line, err)}}
		}
		t, b = owner, foreign.Buffer
	}
	v := &st.spare.Take(1)[0]
	v.step, v.target, v.buffer, v.typ, v.made, v.slot = st, t, b, typ, st.calls, len(st.values)
	v.references.Store(1)
	st.values = append(st.values, v)
	s.region.add(v)
	return Handle{v}
}

func (s *Scope) upload(t *tensor.Tensor) Handle {
	st, line := s.step, callsite.User()
	if s.target == nil {
		return s.Fail("Const", errNoDevice)
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	if err := st.usable(); err != nil {
		return s.failed(err)
	}
	b, err := s.target.whole.Upload(st.ctx, st.nextSite(s.target, line), t)
	if err != nil {
		return s.failed(st.fail(err))
	}
	h := s.adopt(b, customdevice.TypeOf(t), line)
	if s.target.joint != nil {
		h.value.lineage = uint64(digest.Tensor(t))
	}
	return h
}
