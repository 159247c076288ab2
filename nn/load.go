package nn

import (
	"context"
	"fmt"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// Load is like [Build], but takes the variables' initial values from path: a safetensors file, an index of several, or a
// folder as transformers saves one. Each tensor is read when its variable is made, and converted to that variable's type, so
// the model is in memory only once. Names and shapes must match, as for [variable.LoadWeights].
//
// The seed and the initializers serve only for what the files lack: adapters, and variables that [variable.WithMissingAllowed]
// allows, such as a new head. On a device that spans processes, every process calls Load and reads the files itself.
func Load[Model any](ctx context.Context, device customdevice.Device, seed uint64, path string, define func(*Builder) Model,
	options ...variable.LoadOption,
) (Model, []*variable.Variable, error) {
	var none Model
	if ctx == nil {
		return none, nil, invalid.Argument("loading needs a context")
	}
	weights, err := variable.OpenWeights(path, options...)
	if err == nil {
		defer weights.Close()
	}
	from := &source{weights: weights, processes: job.Processes(device)}
	if err := from.agree(ctx, "the files open", err); err != nil {
		return none, nil, err
	}
	return build(&building{ctx: ctx, device: device, seed: seed, source: from}, define)
}

// A source gives first values from files. A nil one has none.
//
// Reading can fail in one process alone, so all agree on each outcome before they go on to the variable's step.
type source struct {
	weights   *variable.Weights
	processes *collective.Comm // or nil
	failed    bool             // a read has, in this process
}

func (s *source) agree(ctx context.Context, reached string, own error) error {
	return job.Agree(ctx, s.processes, job.Loaded, reached, own)
}

// read returns nil if the value is left to its initializer. A refusal, unless it is nil, is why the value cannot be made.
func (s *source) read(ctx context.Context, name string, mayBeNew bool, refusal error, from func(*variable.Weights) (*tensor.Tensor, error)) (value *tensor.Tensor, err error) {
	if s == nil {
		return nil, refusal
	}
	err = refusal
	if err == nil && s.expects(name, mayBeNew) {
		value, err = from(s.weights)
		s.failed = err != nil
	}
	reached := fmt.Sprintf("%q from the files", name)
	if value == nil {
		reached = fmt.Sprintf("%q from its initializer", name)
	}
	if err := s.agree(ctx, reached, err); err != nil {
		return nil, err
	}
	return value, nil
}

// expects reports whether to ask the files for a variable.
func (s *source) expects(name string, mayBeNew bool) bool {
	_, stored := s.weights.Shape(name)
	return stored || !mayBeNew
}

// note takes a variable that is not made because of an earlier failure, so that one error can name every misfit.
func (s *source) note(name string, dtype tensor.DType, shape tensor.Shape, mayBeNew bool) {
	if s != nil && s.failed && s.expects(name, mayBeNew) {
		_, _ = s.weights.Read(name, dtype, shape...) // it fails as before
	}
}

// finish returns the error of the whole model, given the first failure if there was one.
func (s *source) finish(ctx context.Context, failure error) error {
	switch {
	case s != nil && s.failed:
		return s.weights.Check()
	case s == nil || failure != nil:
		return failure
	}
	return s.agree(ctx, "the whole model", s.weights.Check())
}
