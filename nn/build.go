// Package nn builds neural networks from layers whose parameters are mirrored variables.
package nn

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/internal/txn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// A Builder makes the parameters of one model. After a failure it makes no more, and [Build] returns the cause.
type Builder struct {
	*building
	withoutBias bool
	mayBeNew    bool              // the files of a [Load] need not have its parameters
	dtype       tensor.DType      // of its parameters
	options     []variable.Option // of its parameters
}

// building is what a Builder shares with those that derive from it.
type building struct {
	ctx        context.Context
	device     customdevice.Device
	seed       uint64
	source     *source // of first values, or nil if initializers give them all
	parameters []*variable.Variable
	names      map[string]bool // of the parameters
	adapters   *Adapters
	err        error
}

// Build calls define to make a model of any type, and returns it with its variables in the order they were made.
// A parameter's first value depends only on the seed and its name, whatever the device and the rest of the model.
//
// [Load] takes the first values from files. To share parameters, use one layer twice. To freeze some, give the
// optimizer those that [Without] leaves.
func Build[Model any](ctx context.Context, device customdevice.Device, seed uint64, define func(*Builder) Model) (Model, []*variable.Variable, error) {
	return build(&building{ctx: ctx, device: device, seed: seed}, define)
}

func build[Model any](b *building, define func(*Builder) Model) (Model, []*variable.Variable, error) {
	var none Model
	if define == nil {
		return none, nil, invalid.Argument("building a model needs a function that defines it")
	}
	b.names, b.adapters = map[string]bool{}, &Adapters{}
	model := define(&Builder{building: b, dtype: tensor.Float32})
	err := b.source.finish(b.ctx, b.err)
	if err == nil {
		return model, b.parameters, nil
	}
	for _, p := range b.parameters {
		p.Destroy(b.ctx)
	}
	return none, nil, err
}

// WithBias returns a builder of the same model whose layers have a bias or not. By default they have one, and
// b.WithBias(false) is PyTorch's bias=False.
func (b *Builder) WithBias(bias bool) *Builder {
	derived := *b
	derived.withoutBias = !bias
	return &derived
}

// bias makes a layer's bias, or returns nil if it is to have none.
func (b *Builder) bias(name string, initialize Initializer, features int) *variable.Variable {
	if b.withoutBias {
		return nil
	}
	return b.Parameter(name, initialize, features)
}

// An Initializer returns a parameter's first value, given zeros of its type and shape. It may draw random values.
type Initializer func(s *ops.Scope, zeros ops.Handle) ops.Handle

// Uniform draws values from -bound up to bound.
func Uniform(bound float64) Initializer {
	return func(s *ops.Scope, zeros ops.Handle) ops.Handle {
		return ops.MulAdd(s, ops.RandomUniform(s, zeros), ops.Scalar(s, zeros, 2*bound), ops.Scalar(s, zeros, -bound))
	}
}

// Normal draws values with a mean of 0 and the given standard deviation.
func Normal(deviation float64) Initializer {
	return func(s *ops.Scope, zeros ops.Handle) ops.Handle {
		return ops.Scale(s, ops.RandomNormal(s, zeros), deviation)
	}
}

// Constant gives every element one value.
func Constant(value float64) Initializer {
	return func(s *ops.Scope, zeros ops.Handle) ops.Handle { return ops.FillLike(s, zeros, value) }
}

func withinFanIn(inputs int) Initializer { return Uniform(1 / math.Sqrt(float64(max(inputs, 1)))) }

// Parameter makes a parameter for a layer of your own: of float32, unless the builder is [Builder.Frozen]. Its name must
// be new in the model. With a nil initializer it starts as zeros.
func (b *Builder) Parameter(name string, initialize Initializer, shape ...int) *variable.Variable {
	v := b.variable(name, inFloat32(initialize), b.dtype, shape, b.options...)
	if v != nil {
		txn.CellOf(v).Frozen = !v.Trainable()
	}
	return v
}

// State is [Builder.Parameter] for a variable that the layer assigns by itself, and that optimizers leave alone.
func (b *Builder) State(name string, initialize Initializer, dtype tensor.DType, shape ...int) *variable.Variable {
	return b.variable(name, initialize, dtype, shape, variable.WithoutTraining())
}

func (b *Builder) variable(name string, initialize Initializer, dtype tensor.DType, shape []int, options ...variable.Option) *variable.Variable {
	if !b.claim(name) {
		b.source.note(name, dtype, shape, b.mayBeNew)
		return nil
	}
	if whole := customdevice.NewType(dtype, shape); driver.Shards(b.device, whole) {
		return b.shardedVariable(name, initialize, whole, options...)
	}
	first, err := b.firstValue(name, initialize, dtype, shape)
	if err != nil {
		b.failInAll(name, err)
		return nil
	}
	memory.Donate(first, len(first.Bytes()))
	return b.add(name, first, options...)
}

// failInAll takes an error that may be this process's alone, and fails the step in which the others make the variable.
func (b *Builder) failInAll(name string, err error) {
	b.err = fmt.Errorf("parameter %q: %w", name, err)
	if job.Of(b.device) != nil {
		_ = ops.Run(b.ctx, b.device, func(*ops.Scope) error { return b.err }) // which is its error
	}
}

// claim reports whether a variable of that name can be made.
func (b *Builder) claim(name string) bool {
	if b.err == nil && b.names[name] {
		b.err = tensor.Errorf(tensor.AlreadyExists, "the model already has a parameter named %q; rename one layer, or use one layer twice to share it", name)
	}
	return b.err == nil
}

func (b *Builder) add(name string, first any, options ...variable.Option) *variable.Variable {
	p, err := variable.New(b.ctx, b.device, name, first, options...)
	if err != nil {
		b.err = err
		return nil
	}
	b.parameters = append(b.parameters, p)
	b.names[name] = true
	return p
}

// Without returns the variables that belong to none of the named layers or parameters. "encoder" names encoder.weight
// and encoder.norm.bias, but not encoder2.weight. A name that matches nothing is an error.
func Without(variables []*variable.Variable, names ...string) ([]*variable.Variable, error) {
	rest := slices.Clone(variables)
	for _, name := range names {
		belongs := func(v *variable.Variable) bool { return v != nil && strings.HasPrefix(v.Name()+".", name+".") }
		if !slices.ContainsFunc(variables, belongs) {
			return nil, tensor.Errorf(tensor.NotFound, "no variable is named %q, or has a name that begins with %q; check the layer's name", name, name+".")
		}
		rest = slices.DeleteFunc(rest, belongs)
	}
	return rest, nil
}
