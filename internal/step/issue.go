package step

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// Issue runs an op, and fills results with its handles or with failed ones. It takes over attrs.
func (s *Scope) Issue(results []Handle, name string, attrs customdevice.Attrs, operands []Handle) {
	if err := s.tryIssue(results, name, attrs, operands); err != nil {
		for i := range results {
			results[i] = s.failed(err)
		}
	}
}

// apply is Issue for an op with one result.
func (s *Scope) apply(name string, attrs customdevice.Attrs, operands ...Handle) Handle {
	var result [1]Handle
	s.Issue(result[:], name, attrs, operands)
	return result[0]
}

func (s *Scope) tryIssue(results []Handle, name string, attrs customdevice.Attrs, operands []Handle) error {
	if err := s.Err(); err != nil {
		return err
	}
	st, line := s.step, s.line()
	op, attrs, err := resolve(name, attrs)
	if err == nil {
		err = st.checkOperands(operands)
	}
	inferred := s.target == nil
	if err == nil && inferred {
		s, err = s.placed(operands)
	}
	if err == nil && st.trace != nil && (op.def.Foreign || op.record.ForeignResults) {
		err = ErrTracedMove
	}
	if err == nil && !op.def.Foreign && !s.holdsAll(operands) {
		operands, err = s.brought(operands)
	}
	if err != nil {
		return st.reject(s.target, name, line, err)
	}
	if slices.ContainsFunc(operands, Handle.isHalf) {
		types, widens := op.narrowTypes(attrs, operands, s.target.site.Replicas)
		if widens && len(types) == len(results) {
			copy(results, s.issueWidened(types, op.record, attrs, slices.Clone(operands)))
			return s.Err()
		}
	}
	if !s.seesParts && slices.ContainsFunc(operands, Handle.Sharded) {
		return s.issueSharded(results, name, new(op), attrs, slices.Clone(operands), line, inferred)
	}
	observers, err := s.execute(name, &op, attrs, operands, results, line, inferred)
	if len(observers) > 0 {
		s.notify(observers, op.def.Name, attrs, operands, results, line)
	}
	return err
}

// Usable reports whether the handle can be an operand in s.
func (s *Scope) Usable(h Handle) bool { return s.step.checkOperands([]Handle{h}) == nil }

func (st *step) checkOperands(operands []Handle) error {
	for _, h := range operands {
		if err := h.Err(); err != nil {
			return err
		}
		switch owner := h.value.step; {
		case owner == st || owner == nil:
		case owner.trace != nil:
			return errTracedOutside
		case !owner.ended.Load() && (st.trace == nil || owner != st.trace.caller):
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

func (s *Scope) holdsAll(operands []Handle) bool {
	for _, h := range operands {
		if h.value.target != s.target && h.Device() != s.target.device {
			return false
		}
	}
	return true
}

// brought returns the operands as handles of the scope's device.
func (s *Scope) brought(operands []Handle) ([]Handle, error) {
	local := make([]Handle, len(operands))
	for i, h := range operands {
		from := h.Device()
		switch {
		case from == s.target.device:
			local[i] = h
		case from != nil && s.target.parallel:
			return nil, invalid.Argument("operand %d is on %v, not on this parallel device; bring it there with parallel.Replicate, parallel.Shard or parallel.Pack", i, from.Name())
		case from != nil && s.step.RefuseCopies:
			return nil, invalid.Argument("operand %d is on %v, and the step refuses implicit copies; use ops.Copy", i, from.Name())
		default:
			local[i] = s.Copy(h)
		}
	}
	return local, s.Err()
}

// execute checks an op and sends it to the device. It returns who is to be told of it. A refusal gives the name that
// the caller used, and not that of a revision.
func (s *Scope) execute(name string, op *resolved, attrs customdevice.Attrs, operands, results []Handle, line string, inferred bool) ([]observer, error) {
	st, t, def := s.step, s.target, op.def
	st.mu.Lock()
	defer st.mu.Unlock()
	if err := st.usable(); err != nil {
		return nil, err
	}
	st.types, st.buffers = st.types[:0], st.buffers[:0]
	defer func() {
		for _, h := range operands[:len(st.buffers)] {
			if st.mustHold(h.value) {
				h.value.drop()
			}
		}
		clear(st.buffers)
	}()
	for _, h := range operands {
		v := h.value
		if v.step == st && v.released.Load() || st.mustHold(v) && !v.hold() {
			return nil, st.reject(t, name, line, errReleased)
		}
		if err := st.restore(v); err != nil {
			v.drop()
			return nil, err
		}
		st.types = append(st.types, v.bufferType())
		st.buffers = append(st.buffers, st.bufferOf(h))
	}
	types, err := op.infer(attrs, st.types, t.site.Replicas)
	if err == nil && len(types) != len(results) {
		err = invalid.Argument("the op has %d results, not %d; ask for them with ops.ApplyN", len(types), len(results))
	}
	if err != nil {
		return nil, st.reject(t, name, line, err)
	}
	if def.Foreign {
		if err := st.markForeign(operands); err != nil {
			return nil, st.fail(err)
		}
	}
	st.op.Name, st.op.Attrs, st.op.Results, st.op.Record = def.Name, attrs, types, op.record
	buffers, err := t.whole.Run(st.ctx, st.nextSite(t, line, inferred), &st.op, st.buffers)
	if err != nil {
		return nil, st.fail(err)
	}
	for i, b := range buffers {
		results[i] = s.adopt(b, types[i], line)
	}
	if s.segment != nil && op.recomputable() {
		s.remember(line, operands, results)
	} else if len(st.window.resident) > 0 && st.areTransient(operands) && op.recomputable() && slices.ContainsFunc(results, isLarge) {
		s.rememberTransient(line, operands, results)
	}
	if t.joint != nil {
		t.joint.derive(def, st.op.Op, operands, results)
	}
	return st.observers, nil
}

// mustHold reports whether an operand could lose its buffer while an op is being issued. The mutex keeps the step's own
// values from being released, but restoring one operand may evict another.
func (st *step) mustHold(v *value) bool { return v.step != st || v.origin != nil }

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
	v.step, v.target, v.buffer, v.typ, v.made, v.slot = st, t, b, typ, st.calls, int32(len(st.values))
	v.references.Store(1)
	st.values = append(st.values, v)
	s.region.add(v)
	return Handle{v}
}
