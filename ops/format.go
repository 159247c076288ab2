package ops

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/step"
)

const printedComponents = 8

// String waits for the value and formats it on one line, with its shape, type and device. A parallel value shows
// each component, a long value is cut, and a handle that cannot be read shows why.
func (h Handle) String() string {
	var text string
	err := h.engine().Inspect(func(s *step.Scope, lent step.Handle) (err error) {
		text, err = formatValue((*Scope)(s), Handle(lent))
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
