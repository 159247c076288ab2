package onnx

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/onnx/internal/export"
	"github.com/lockstep/lockstep/onnx/internal/file"
	"github.com/lockstep/lockstep/onnx/internal/graph"
	"github.com/lockstep/lockstep/onnx/internal/pb"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// Save writes the model for inference, with its variables' current values and its [Model.Metadata]. The file is replaced
// whole or not at all. Past 2 GiB, the weights go to a second file, whose name is path with ".data" added.
//
// The graph stays as it was, but a fixed batch size becomes a free one. If the nodes contain that size, the graph is written
// anew, as by [Export]. A model that mixes the examples keeps its batch size. On a device that spans processes, every process
// calls Save and the first one writes.
func (m *Model) Save(ctx context.Context, path string) error {
	if m == nil || m.messages == nil {
		return tensor.Errorf(tensor.FailedPrecondition, "only a model that was loaded for training can be saved; leave out onnx.WithoutTraining")
	}
	values, err := readAll(ctx, m.device, m.graph.Variables)
	if err != nil {
		return err
	}
	messages := file.ForInference(m.messages, values)
	if inputs, fixed := m.withFreeBatch(); fixed > 0 {
		record := func(freeBatch bool) (*export.Recording, error) {
			return export.Record(ctx, m.device, inputs, fixed, func(s *ops.Scope, in []ops.Handle) []ops.Handle {
				return m.run(s, graph.Call{Inputs: in, FreeBatch: freeBatch})
			})
		}
		// What the model means for other sizes is known only if it can be repeated for them.
		if meant, err := record(false); err == nil {
			if free, err := record(true); err == nil && free.ComputesAs(meant) {
				file.FreeBatch(messages, meant.Inputs(), meant.Outputs(names(m.Outputs())))
			} else if anew, err := meant.Model(names(m.Outputs()), values); err == nil {
				messages = anew
			}
		}
	}
	messages.Metadata = entriesOf(m.Metadata())
	return write(ctx, m.device, path, messages)
}

// withFreeBatch returns the inputs with a free axis 0 if it has the length of the first's, which it returns too. That is 0 if
// the batch is free already, or if there are other free axes.
func (m *Model) withFreeBatch() (inputs []file.Declared, fixed int) {
	for _, info := range m.graph.Inputs {
		input := file.Describe(info)
		if input.DType == 0 || input.Shape == nil || slices.Contains(input.Shape, -1) {
			return nil, 0
		}
		fixed = cmp.Or(fixed, input.Batch())
		if input.Batch() == fixed && fixed > 0 {
			input.Shape[0] = -1
		}
		inputs = append(inputs, input)
	}
	return inputs, fixed
}

func names(values []Value) (all []string) {
	for _, v := range values {
		all = append(all, v.Name)
	}
	return all
}

// A Program is a model that is defined in Go, for [Export].
type Program struct {
	// Forward computes the outputs from the inputs. It is traced in inference mode for several batch sizes. The traces must be
	// the same, but for lengths that grow in proportion to the batch.
	Forward function.Body
	// Variables are all the variables that Forward reads.
	Variables []*variable.Variable
	// Inputs describe the arguments of Forward. A shape has -1 for the batch axis, and no other axis may be free.
	Inputs []Value
	// Outputs names the results of Forward.
	Outputs []string
	// Metadata is written as the model's metadata_props, which [Model.Metadata] reads. Keys and values must be UTF-8.
	Metadata map[string]string
}

// Export writes a program as an ONNX model of opset 20. It writes its files as [Model.Save] does. If the program has an op that
// ONNX cannot express, the error has the code Unimplemented.
func Export(ctx context.Context, path string, p Program) error {
	if ctx == nil || p.Forward == nil || slices.ContainsFunc(p.Variables, func(v *variable.Variable) bool { return v == nil || v.Device() == nil }) {
		return invalid.Argument("exporting needs a context and a Forward function, and no variable may be nil")
	}
	metadata := entriesOf(p.Metadata)
	for _, entry := range metadata {
		if err := checkEntry(entry.GetKey(), entry.GetValue()); err != nil {
			return fmt.Errorf("exporting %q: %w", path, err)
		}
	}
	var device customdevice.Device
	if len(p.Variables) > 0 {
		device = p.Variables[0].Device()
	} else {
		device = cpu.New(0)
		defer device.Close() //nolint:errcheck // which cannot fail
	}
	var inputs []file.Declared
	for _, input := range p.Inputs {
		inputs = append(inputs, file.Declared(input))
	}
	recording, err := export.Record(ctx, device, inputs, 0, p.Forward)
	if errors.Is(err, function.ErrUntraceable) && len(p.Variables) == 0 {
		err = fmt.Errorf("%w; if the model has variables, list them in Program.Variables", err)
	}
	if err != nil {
		return fmt.Errorf("exporting %q: %w", path, err)
	}
	values, err := readAll(ctx, device, p.Variables)
	if err != nil {
		return err
	}
	messages, err := recording.Model(p.Outputs, values)
	if err != nil {
		return fmt.Errorf("exporting %q: %w", path, err)
	}
	messages.Metadata = metadata
	return write(ctx, device, path, messages)
}

// readAll returns one snapshot of the variables, by name.
func readAll(ctx context.Context, device customdevice.Device, variables []*variable.Variable) (map[string]*tensor.Tensor, error) {
	values, owners := map[string]*tensor.Tensor{}, map[string]*variable.Variable{}
	return values, ops.Run(ctx, device, func(s *ops.Scope) (err error) {
		for _, v := range variables {
			if other := owners[v.Name()]; other != nil && other != v {
				return invalid.Argument("two variables are named %q; give each a name of its own", v.Name())
			}
			owners[v.Name()] = v
			values[v.Name()], err = v.Read(s).Read(ctx)
			if err != nil {
				return err
			}
		}
		return nil
	})
}

func write(ctx context.Context, device customdevice.Device, path string, messages *pb.Model) (err error) {
	processes := job.Processes(device)
	if job.IsFirst(processes) {
		err = file.Write(path, messages, file.MaxBytes)
	}
	return job.Agree(ctx, processes, job.Saved, "", err)
}
