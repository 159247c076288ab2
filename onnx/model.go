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

// A Model is an ONNX model that has been loaded onto a device. It is safe for concurrent use.
type Model struct {
	name     string
	device   customdevice.Device
	graph    *graph.Graph
	messages *pb.Model // without the elements of the variables; nil if it is only for inference
	settings settings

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

// An Option adjusts [Load] and [Parse].
type Option func(*settings)

type settings struct {
	graph.Settings
	eager   bool
	refusal error // of an option
}

// WithTrained chooses by name which weights optimizers change. The function is asked about every weight but the statistics of
// batch norms. By default, all weights are trained that are finite and that the exporter has not marked as buffers or constants.
func WithTrained(choose func(name string) bool) Option {
	return func(s *settings) { s.Trained = choose }
}

// WithoutTraining loads a model for inference only, whatever the scope's mode. Everything that depends on the weights alone is
// computed once, and batch norms are folded into their convolutions. The variables hold those results in place of the file's
// weights, so the model cannot be saved.
func WithoutTraining() Option { return func(s *settings) { s.Frozen = true } }

// WithoutTracing has [Model.Call] run its ops eagerly, one by one. The results have the same bits.
func WithoutTracing() Option { return func(s *settings) { s.eager = true } }

// Load reads the model at path, with any external data from inside its folder, and makes its variables on the device. If the
// model needs anything that is not supported, the error has the code Unimplemented and lists all of it.
//
// On a device that spans processes, every process calls Load and reads the file itself. Of a large sharded weight it reads
// only its own rows.
func Load(ctx context.Context, device customdevice.Device, path string, options ...Option) (*Model, error) {
	m, err := load(ctx, device, filepath.Base(path), func(mayDefer bool) (*file.Source, error) { return file.Open(path, mayDefer) }, options)
	if err != nil {
		return nil, fmt.Errorf("model %q: %w", path, err)
	}
	return m, nil
}

// Parse is like [Load], but takes the bytes of a model without external data, such as an embedded file. It does not keep data.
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
	if m.settings.refusal != nil {
		return nil, m.settings.refusal
	}
	if m.settings.Frozen && m.settings.Trained != nil {
		return nil, invalid.Argument("WithTrained and WithoutTraining contradict each other; pass one")
	}
	source, err := open(!m.settings.Frozen) // a frozen model's weights are computed with on the host
	if err == nil {
		defer source.Close()
	}
	// A process that cannot read the file must not leave the others waiting for its first variable.
	if err := job.Agree(ctx, job.Processes(device), job.Loaded, "", err); err != nil {
		return nil, err
	}
	m.graph, err = graph.Load(ctx, device, source, m.settings.Settings)
	if err != nil {
		return nil, err
	}
	m.metadata = metadataOf(source.Metadata)
	if !m.settings.Frozen {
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

// Variables returns the weights and the statistics of batch norms, in the file's order. Give an optimizer all of them: it
// changes only those that are trainable.
func (m *Model) Variables() []*variable.Variable { return slices.Clone(m.graph.Variables) }
