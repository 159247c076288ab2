package testutil

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/optest"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// An opCase is an op with the shapes of its operands. It is tried on every type.
type opCase struct {
	name     string
	attrs    customdevice.Attrs
	operands []operand
	accuracy accuracy
}

// An accuracy says how far a float may be from the reference.
type accuracy uint8

const (
	exact   accuracy = iota // the same bits, or NaN for NaN
	rounded                 // within a few units in the last place
	summed                  // within the error of adding up an operand's elements in any order
)

// An operand says what an op case feeds its op.
type operand struct {
	shape   tensor.Shape
	dtype   tensor.DType // 0 for the type being tried
	values  func(random *rand.Rand, dtype tensor.DType) uint64
	sharded bool
}

// ordinary values are small, and often tie.
func ordinary(random *rand.Rand, dtype tensor.DType) uint64 {
	switch {
	case dtype == tensor.Bool:
		return random.Uint64N(2)
	case dtype.IsInteger():
		return optest.Wrap(dtype, random.Uint64N(19)-9)
	case random.IntN(4) == 0:
		return optest.FromFloat(dtype, float64(random.IntN(5)-2))
	}
	return optest.FromFloat(dtype, 4*random.Float64()-2)
}

var extremes = []float64{
	math.NaN(), math.Inf(1), math.Inf(-1), 0, math.Copysign(0, -1), 1, -1, 0.5, -2.5, 90, -110, 300, 65520, 1<<24 + 2, -1 << 40, 1e-20, 1e30, -1e300,
}

// extreme values are the awkward floats, or integers of any size with the type's limits among them.
func extreme(random *rand.Rand, dtype tensor.DType) uint64 {
	if dtype.IsInteger() && random.IntN(2) == 0 {
		return optest.Wrap(dtype, random.Uint64())
	}
	return optest.FromFloat(dtype, extremes[random.IntN(len(extremes))])
}

// spiked values are ordinary but for a few, and so have one sum in any order.
func spiked(random *rand.Rand, dtype tensor.DType) uint64 {
	if random.IntN(8) == 0 {
		return optest.FromFloat(dtype, extremes[random.IntN(3)])
	}
	return ordinary(random, dtype)
}

// masked values are spiked, but never with +∞.
func masked(random *rand.Rand, dtype tensor.DType) uint64 {
	if value := spiked(random, dtype); value != optest.FromFloat(dtype, math.Inf(1)) {
		return value
	}
	return optest.FromFloat(dtype, math.Inf(-1))
}

func checkLocalOps(ctx context.Context, d customdevice.Device) error {
	return checkCases(ctx, d, localCases(customdevice.Replicas(d)))
}

func checkCollectiveOps(ctx context.Context, d customdevice.Device) error {
	if err := checkCases(ctx, d, collectiveCases(customdevice.Replicas(d))); err != nil {
		return err
	}
	return beside(d, []customdevice.Device{d}, func(pd *parallel.Device) error {
		return checkCases(ctx, pd, collectiveCases(customdevice.Replicas(pd)))
	})
}

func checkCases(ctx context.Context, d customdevice.Device, cases []opCase) error {
	for number, c := range cases {
		progressed(ctx)
		for dtype := tensor.Bool; dtype <= tensor.Float64; dtype++ {
			t := newTrial(c, dtype, customdevice.Replicas(d), rand.New(rand.NewPCG(uint64(number), uint64(dtype))))
			if t == nil {
				continue
			}
			if err := t.check(ctx, d); err != nil {
				return fmt.Errorf("in %v: %w", logging.Entry{Name: c.name, Attrs: t.attrs, Operands: t.types}, err)
			}
		}
	}
	return nil
}

// A trial is an op case with its data.
type trial struct {
	opCase
	dtype  tensor.DType
	wholes []optest.Array
	types  []customdevice.Type
	parts  [][]optest.Array // by replica
}

// newTrial returns nil for all types but float32, if nothing in the case depends on the type.
func newTrial(c opCase, dtype tensor.DType, replicas int, random *rand.Rand) *trial {
	t := &trial{opCase: c, dtype: dtype, parts: make([][]optest.Array, replicas)}
	if c.attrs.DType("dtype") == 0 && c.attrs["dtype"] != nil {
		t.attrs = c.attrs.Clone()
		t.attrs["dtype"] = dtype
	} else if dtype != tensor.Float32 && !slices.ContainsFunc(c.operands, func(o operand) bool { return o.dtype == 0 }) {
		return nil
	}
	for i, o := range c.operands {
		own := cmp.Or(o.dtype, dtype)
		whole := optest.Build(own, o.shape, func([]int) uint64 {
			value := o.values(random, own)
			if c.name == "Div" && i == 1 && own.IsInteger() {
				return max(value, 1)
			}
			return value
		})
		t.add(whole, o.sharded)
	}
	return t
}

// check leaves it to the reference to say which types an op takes. A shape rule that lost one would excuse itself.
func (t *trial) check(ctx context.Context, d customdevice.Device) error {
	if optest.Takes(t.name, t.attrs, t.dtype) {
		err := ops.Run(ctx, d, t.run)
		if refusesType(err) {
			return nil
		}
		return err
	}
	def, err := customdevice.LookupOp(t.name)
	if err != nil {
		return err
	}
	if _, err := def.Infer(t.attrs, t.types, len(t.parts)); err == nil {
		return fmt.Errorf("the shape rule takes %v, for which the reference has no results", t.dtype)
	}
	return nil
}

func (t *trial) add(whole optest.Array, sharded bool) {
	parts, typ := slices.Repeat([]optest.Array{whole}, len(t.parts)), customdevice.NewType(whole.DType, whole.Shape)
	if sharded {
		var shapes []tensor.Shape
		parts = optest.Shard(whole, len(t.parts))
		for _, part := range parts {
			shapes = append(shapes, part.Shape)
		}
		typ = customdevice.PerDeviceType(whole.DType, shapes)
	}
	t.wholes, t.types = append(t.wholes, whole), append(t.types, typ)
	for replica, part := range parts {
		t.parts[replica] = append(t.parts[replica], part)
	}
}

func (t *trial) run(s *ops.Scope) error {
	operands := make([]ops.Handle, len(t.wholes))
	for i, whole := range t.wholes {
		if t.operands[i].sharded {
			operands[i] = parallel.Shard(s, whole.Tensor())
		} else {
			operands[i] = ops.Const(s, whole.Tensor())
		}
	}
	want := optest.Apply(t.name, t.attrs, t.parts)
	results := ops.ApplyN(s, len(want[0]), t.name, t.attrs, operands...)
	if err := t.compare(s, "result", results, want, t.accuracy); err != nil {
		return err
	}
	return t.compare(s, "afterwards, operand", operands, t.parts, exact)
}

func (t *trial) compare(s *ops.Scope, role string, handles []ops.Handle, want [][]optest.Array, accuracy accuracy) error {
	for i, h := range handles {
		for replica, leaf := range parallel.UnpackReplicas(s, h) {
			value, err := leaf.Read(s.Context())
			if err != nil {
				return err
			}
			got, due := optest.From(value), want[replica][i]
			diff := fmt.Sprintf("it is %v%v, not %v%v", got.DType, got.Shape, due.DType, due.Shape)
			if got.DType == due.DType && got.Shape.Equal(due.Shape) {
				diff = firstDifference(got, due, t.near(accuracy, due.DType))
			}
			if diff != "" {
				return fmt.Errorf("%s %d%s is wrong: %s; the operands are %v", role, i, onReplica(s.Device(), replica), diff, t.tensors(replica))
			}
		}
	}
	return nil
}

// tolerances are relative, and leave room for exponentials and logarithms that are not correctly rounded.
var tolerances = map[tensor.DType]float64{tensor.Float16: 0x1p-10, tensor.BFloat16: 0x1p-7, tensor.Float32: 0x1p-20, tensor.Float64: 0x1p-48}

func (t *trial) near(accuracy accuracy, dtype tensor.DType) func(got, want float64) bool {
	floor := 1e-30 // so denormals may be flushed
	for _, whole := range t.wholes {
		if accuracy == summed {
			floor = max(floor, 4*math.Sqrt(float64(len(whole.Elements))))
		}
	}
	return func(got, want float64) bool {
		return accuracy != exact && math.Abs(got-want) <= tolerances[dtype]*(math.Abs(want)+floor)
	}
}

func (t *trial) tensors(replica int) (tensors []*tensor.Tensor) {
	for _, part := range t.parts[replica] {
		tensors = append(tensors, part.Tensor())
	}
	return tensors
}
