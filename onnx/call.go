package onnx

import (
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/onnx/internal/graph"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// Call computes the model's outputs from its inputs, in the order of [Model.Inputs] and [Model.Outputs]. It returns a handle
// for each output even if it fails.
//
// Inputs are mirrored, or sharded along axis 0. The outputs are those of the whole batch. An output with a row for each example
// is sharded like the inputs, and any other is mirrored. A model that was exported with a fixed batch size takes other sizes
// too, unless a node would then mix the examples. Nodes that were exported in training mode follow the scope's mode.
//
// The call is traced as in package function, and so runs eagerly under a gradient tape. If an input's elements decide a shape,
// Call reads them and keeps a trace for each value. Within another trace, such a read fails with [function.ErrUntraceable].
func (m *Model) Call(s *ops.Scope, inputs ...ops.Handle) []ops.Handle {
	if m == nil || m.graph == nil {
		return []ops.Handle{s.Fail("Call", errNoModel)}
	}
	if len(inputs) != len(m.graph.Inputs) {
		s.Fail(m.name, invalid.Argument("the model takes %d inputs, not %d; Model.Inputs lists them", len(m.graph.Inputs), len(inputs)))
	}
	if s.Err() != nil {
		return m.failed(s)
	}
	if s.Device() == nil {
		s = s.On(m.device)
	}
	if m.settings.Frozen {
		s = s.In(ops.Inference)
	}
	known, key, traceable := m.deciding(s, inputs)
	body := func(s *ops.Scope, inputs []ops.Handle) []ops.Handle {
		return m.run(s, graph.Call{Inputs: inputs, Known: known})
	}
	if m.settings.eager || !traceable {
		return s.Tidy(func(s *ops.Scope) []ops.Handle { return body(s, inputs) })
	}
	f, found := m.functions.Get(key)
	if !found {
		f = function.New(m.name, body)
		m.functions.Add(key, f)
	}
	return f.Call(s, inputs...)
}

// Forward calls a model that has one input, and returns its first output. With it, a Model implements nn.Layer.
func (m *Model) Forward(s *ops.Scope, x ops.Handle) ops.Handle { return m.Call(s, x)[0] }

func (m *Model) run(s *ops.Scope, call graph.Call) []ops.Handle {
	if outputs := m.graph.Run(s, call); outputs != nil {
		return outputs
	}
	return m.failed(s)
}

func (m *Model) failed(s *ops.Scope) []ops.Handle {
	return slices.Repeat([]ops.Handle{s.Fail(m.name, s.Err())}, len(m.graph.Outputs))
}

// maxDeciding is the most elements of an input for which a model is traced.
const maxDeciding = 1024

// deciding reads the inputs that decide shapes or branches. The key tells their elements from any others.
func (m *Model) deciding(s *ops.Scope, inputs []ops.Handle) (known map[int]*tensor.Tensor, key string, traceable bool) {
	if m.graph.Eager {
		return nil, "", false
	}
	for _, i := range m.graph.Deciding {
		h := inputs[i]
		if h.Len() > maxDeciding || h.Type().Kind == customdevice.PerDevice {
			return nil, "", false
		}
		t, err := h.Read(s.Context())
		if err != nil {
			return nil, "", false // and the run meets the same failure
		}
		if known == nil {
			known = map[int]*tensor.Tensor{}
		}
		known[i], key = t, fmt.Sprintf("%s%v%x;", key, h.Type(), t.Bytes())
	}
	return known, key, true
}
