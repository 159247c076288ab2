package ops

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/driver"
)

const printedComponents = 8

// String waits for the value and formats it on one line, with its shape, type and device. A parallel value shows
// each component, a long value is cut, and a handle that cannot be read shows why.
func (h Handle) String() string {
	var text string
	err := h.inspect(func(s *Scope, h Handle) (err error) {
		text, err = formatValue(s, h)
		return err
	})
	if err != nil {
		return "<" + strings.ReplaceAll(err.Error(), "\n", "; ") + ">"
	}
	shape, place := "ragged", "host"
	if common, err := h.Shape(); err == nil {
		shape = common.String()
	}
	if device := h.Device(); device != nil {
		place = device.Name().String()
	}
	return fmt.Sprintf("%s shape=%s type=%v device=%s", text, shape, h.DType(), place)
}

// inspect lends the finished value to a step of its own, so that printing can neither fail the handle's step nor
// appear on its tape.
func (h Handle) inspect(look func(*Scope, Handle) error) error {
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
		if err := v.step.waitFor(v.target); err != nil {
			return err
		}
	}
	return Run(context.Background(), h.Device(), func(s *Scope) error {
		lent := &value{step: s.step, target: s.target, buffer: v.buffer, typ: v.typ}
		lent.references.Store(1)
		return look(s, Handle{lent})
	}, alone)
}

func (st *step) waitFor(t *target) error {
	st.mu.Lock()
	defer st.mu.Unlock()
	if st.ended.Load() {
		return nil
	}
	return st.fail(t.whole.Wait(st.ctx, t.site))
}

func formatValue(s *Scope, h Handle) (string, error) {
	if err := h.Err(); err != nil {
		return "", err
	}
	topology, parallel := customdevice.Find[customdevice.Topology](h.Device())
	if !parallel {
		t, err := h.Read(s.Context())
		return t.String(), err
	}
	components := topology.Components()
	acrossTasks := slices.ContainsFunc(components, func(d customdevice.Device) bool { return !driver.SameTask(d.Name(), components[0].Name()) })
	var fields []string
	for i, part := range ApplyN(s.On(h.Device()), len(components), customdevice.OpUnpack, driver.PackAttrs(h.Device(), customdevice.Type{}), h) {
		if i == printedComponents {
			fields = append(fields, "...")
			break
		}
		text, err := formatValue(s, part)
		if err != nil {
			return "", err
		}
		name := components[i].Name().Short()
		if acrossTasks {
			name = components[i].Name().String()
		}
		fields = append(fields, fmt.Sprintf("%q: %s", name, text))
	}
	return "{" + strings.Join(fields, ", ") + "}", nil
}
