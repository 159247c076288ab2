package onnx

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"sync"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/onnx/internal/file"
	"github.com/lockstep/lockstep/onnx/internal/graph"
	"github.com/lockstep/lockstep/onnx/internal/pb"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// A Model is one that has been loaded onto a device. It is safe for concurrent use.
type Model struct {
	name     string
	device   customdevice.Device
	graph    *graph.Graph
	messages *pb.Model // without the elements of the variables; nil if it is only for inference
	settings

	// functions has one for each set of values that the inputs which decide shapes have had.
	functions *lru.Cache[string, *function.Function]

	mu       sync.Mutex
	metadata map[string]string // guarded by mu; not nil once the model is loaded
}

var errNoModel = invalid.Argument("the model is nil or zero; make one with onnx.Load")

// A Value describes an input or an output of a model.
type Value struct {
	Name  string
	DType tensor.DType // 0 if the model does not say
	Shape tensor.Shape // with -1 for a free axis; nil if the model does not say
}

// String gives the type and the shape, as in float32[?,3].
func (v Value) String() string { return file.Declared(v).String() }

// An Option adjusts Load.
type Option func(*settings)

type settings struct {
	graph.Settings
	eager   bool
	refusal error // of an option
}

// WithTrained chooses the weights that optimizers change, by their names. It is asked about all but the statistics of batch
// norms. The default is all that hold finite numbers and that the exporter has not marked as something else, such as a buffer.
func WithTrained(choose func(name string) bool) Option {
	return func(s *settings) { s.Trained = choose }
}

// WithoutTraining loads a model only for inference, whatever the scope's mode. All that depends on the weights alone is
// then computed once, and batch norms become part of their convolutions. Its variables hold those results, so it cannot be saved.
func WithoutTraining() Option { return func(s *settings) { s.Frozen = true } }

// WithoutTracing has [Model.Call] issue the ops one by one. The bits are the same.
func WithoutTracing() Option { return func(s *settings) { s.eager = true } }

// Load reads the model at path, with any external data from inside its folder, and makes its variables on the device. If the
// model needs what is not supported, the error is Unimplemented and lists all of that. On a device that spans processes, all
// call it and each reads for itself; of a large weight that is sharded, only its own rows.
func Load(ctx context.Context, device customdevice.Device, path string, options ...Option) (*Model, error) {
	m, err := load(ctx, device, filepath.Base(path), func(mayDefer bool) (*file.Source, error) { return file.Open(path, mayDefer) }, options)
	if err != nil {
		return nil, fmt.Errorf("model %q: %w", path, err)
	}
	return m, nil
}

// Parse is [Load] for the bytes of a model that has no external data, such as an embedded one. It does not keep them.
func Parse(ctx context.Context, device customdevice.Device, data []byte, options ...Option) (*Model, error) {
	m, err := load(ctx, device, "model", func(bool) (*file.Source, error) { return file.Parse(data) }, options)
	if err != nil {
		return nil, fmt.Errorf("the model: %w", err)
	}
	return m, nil
}

// tracedValues is how many sets of deciding values keep their traces.
const tracedValues = 16

func load(ctx context.Context, device customdevice.Device, name string, open func(mayDefer bool) (*file.Source, error), options []Option) (*Model, error) {
	if ctx == nil || device == nil {
		return nil, invalid.Argument("loading needs a context and a device")
	}
	m := &Model{name: name, device: device}
	option.Apply(&m.settings, options)
	if m.refusal != nil {
		return nil, m.refusal
	}
	if m.Frozen && m.Trained != nil {
		return nil, invalid.Argument("WithTrained and WithoutTraining contradict each other; pass one")
	}
	source, err := open(!m.Frozen) // a frozen model's weights are computed with on the host
	if err == nil {
		defer source.Close()
	}
	// A process that cannot read the file must not leave the others waiting for its first variable.
	if err := job.Agree(ctx, job.Processes(device), job.Loaded, "", err); err != nil {
		return nil, err
	}
	m.graph, err = graph.Load(ctx, device, source, m.Settings)
	if err != nil {
		return nil, err
	}
	m.metadata = metadataOf(source.Metadata)
	if !m.Frozen {
		m.messages = source.Model
	}
	m.functions, err = lru.New[string, *function.Function](tracedValues)
	return m, err
}

// Inputs describes what [Model.Call] takes.
func (m *Model) Inputs() []Value { return describe(m.graph.Inputs) }

// Outputs describes what [Model.Call] gives.
func (m *Model) Outputs() []Value { return describe(m.graph.Outputs) }

func describe(infos []*pb.ValueInfo) (values []Value) {
	for _, info := range infos {
		values = append(values, Value(file.Describe(info)))
	}
	return values
}

// Variables returns the weights and the statistics of batch norms, in the file's order. Optimizers take all of them, and
// change those that are trainable.
func (m *Model) Variables() []*variable.Variable { return slices.Clone(m.graph.Variables) }
