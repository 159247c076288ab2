// Package gputest has the work on which GPU devices are compared with the CPU, bit for bit. It reaches every kernel, and
// every way in which a sum is cut.
package gputest

import (
	"context"
	"fmt"
	"hash/crc32"
	"math"
	"math/rand/v2"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/optest"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

type (
	scope   = *ops.Scope
	handles = []ops.Handle
)

// A Case is a function, and what to feed it.
type Case struct {
	Name     string
	Operands []optest.Operand // float32 where they name no type, and standard normal where they have no values
	Body     function.Body
}

// Inputs returns values for the operands, the same at every call.
func (c Case) Inputs() (inputs []*tensor.Tensor) {
	random := rand.New(rand.NewPCG(uint64(crc32.ChecksumIEEE([]byte(c.Name))), 0))
	for _, o := range c.Operands {
		inputs = append(inputs, draw(o, random))
	}
	return inputs
}

// Run returns the case's results on a device that has one replica.
func (c Case) Run(ctx context.Context, d customdevice.Device, traced bool) (results []*tensor.Tensor, err error) {
	err = ops.Run(ctx, d, func(s scope) error {
		var in handles
		for _, input := range c.Inputs() {
			in = append(in, ops.Const(s, input))
		}
		body := c.Body
		if traced {
			body = func(s scope, in handles) handles { return function.New(c.Name, c.Body).Call(s, in...) }
		}
		for _, h := range body(s, in) {
			t, err := h.Read(ctx)
			if err != nil {
				return err
			}
			results = append(results, t)
		}
		return nil
	}, ops.WithSeed(1, 2))
	return results, err
}

func draw(o optest.Operand, random *rand.Rand) *tensor.Tensor {
	a := optest.Array{DType: o.DType, Shape: o.Shape, Elements: make([]uint64, o.Shape.Len())}
	if a.DType == 0 {
		a.DType = tensor.Float32
	}
	for i := range a.Elements {
		if o.Values != nil {
			a.Elements[i] = o.Values(random, a.DType)
		} else {
			a.Elements[i] = optest.FromFloat(a.DType, random.NormFloat64())
		}
	}
	return a.Tensor()
}

// Difference describes the first element whose bits differ, or returns "". All NaNs count as one.
func Difference(got, want []*tensor.Tensor) string {
	if len(got) != len(want) {
		return fmt.Sprintf("there are %d results, not %d", len(got), len(want))
	}
	for result := range want {
		if got[result].Equal(want[result]) {
			continue
		}
		a, b := optest.From(got[result]), optest.From(want[result])
		if a.DType != b.DType || !a.Shape.Equal(b.Shape) {
			return fmt.Sprintf("result %d is %v%v, not %v%v", result, a.DType, a.Shape, b.DType, b.Shape)
		}
		for i := range b.Elements {
			bothNaN := b.DType.IsFloat() && math.IsNaN(a.Float(i)) && math.IsNaN(b.Float(i))
			if a.Elements[i] != b.Elements[i] && !bothNaN {
				return fmt.Sprintf("element %d of result %d, %v%v, is %v, not %v", i, result, b.DType, b.Shape, a.Value(i), b.Value(i))
			}
		}
	}
	return ""
}

func reals(dtype tensor.DType, shape ...int) optest.Operand {
	return optest.Operand{DType: dtype, Shape: shape}
}

func singles(shape ...int) optest.Operand { return reals(tensor.Float32, shape...) }

// below returns int32s from 0 up to a limit. The low ones are frequent, as the words of a text are.
func below(limit int, shape ...int) optest.Operand {
	return optest.Operand{DType: tensor.Int32, Shape: shape, Values: func(random *rand.Rand, _ tensor.DType) uint64 {
		return uint64(float64(limit) * math.Pow(random.Float64(), 4))
	}}
}

// differentiated returns a case that gives the result of f, and the gradients of a sum of that by all float operands.
func differentiated(name string, f func(s scope, in handles) ops.Handle, operands ...optest.Operand) Case {
	return Case{name, operands, func(s scope, in handles) handles {
		tape := autodiff.Record(s)
		var sources handles
		for _, h := range in {
			if h.DType() == tensor.Float32 || h.DType() == tensor.Float64 {
				sources = append(sources, h)
			}
		}
		y := f(s, in)
		target := ops.Sum(s, ops.Mul(s, y, ops.RandomNormal(s, y)))
		return append(handles{y}, autodiff.Gradients(tape, target, sources...)...)
	}}
}
