package testutil

import (
	"cmp"
	"context"
	"fmt"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/optest"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

func checkLocalOps(ctx context.Context, d customdevice.Device) error {
	return checkOps(ctx, d, func(op *optest.Op) bool { return !op.Collective })
}

func checkCollectiveOps(ctx context.Context, d customdevice.Device) error {
	collective := func(op *optest.Op) bool { return op.Collective }
	if err := checkOps(ctx, d, collective); err != nil {
		return err
	}
	return beside(d, []customdevice.Device{d}, func(pd *parallel.Device) error { return checkOps(ctx, pd, collective) })
}

func checkOps(ctx context.Context, d customdevice.Device, wanted func(*optest.Op) bool) error {
	for _, op := range optest.All() {
		if !wanted(op) {
			continue
		}
		if err := checkOp(ctx, d, op); err != nil {
			return err
		}
	}
	return nil
}

// checkOp seeds the data by the op's name, so that a new op changes that of no other.
func checkOp(ctx context.Context, d customdevice.Device, op *optest.Op) error {
	replicas, opSeed := customdevice.Replicas(d), uint64(crc32.ChecksumIEEE([]byte(op.Name)))<<32
	for number, c := range op.Cases(replicas) {
		progressed(ctx)
		for dtype := tensor.Bool; dtype <= tensor.Float64; dtype++ {
			t := newTrial(op, c, dtype, replicas, rand.New(rand.NewPCG(opSeed+uint64(number), uint64(dtype))))
			if t == nil {
				continue
			}
			if err := t.check(ctx, d); err != nil {
				return fmt.Errorf("in %v: %w", logging.Entry{Name: op.Name, Attrs: t.Attrs, Operands: t.types}, err)
			}
		}
	}
	return nil
}

// A trial is one case of an op on one type, with its data.
type trial struct {
	optest.Case
	op     *optest.Op
	dtype  tensor.DType
	wholes []optest.Array
	types  []customdevice.Type
	parts  [][]optest.Array // by replica
}

// newTrial returns nil for all types but float32, if nothing in the case depends on the type.
func newTrial(op *optest.Op, c optest.Case, dtype tensor.DType, replicas int, random *rand.Rand) *trial {
	t := &trial{Case: c, op: op, dtype: dtype, parts: make([][]optest.Array, replicas)}
	if c.Attrs.DType("dtype") == 0 && c.Attrs["dtype"] != nil {
		t.Attrs = c.Attrs.Clone()
		t.Attrs["dtype"] = dtype
	} else if dtype != tensor.Float32 && !slices.ContainsFunc(c.Operands, func(o optest.Operand) bool { return o.DType == 0 }) {
		return nil
	}
	for _, o := range c.Operands {
		own := cmp.Or(o.DType, dtype)
		t.add(optest.Build(own, o.Shape, func([]int) uint64 { return o.Values(random, own) }), o.Sharded)
	}
	return t
}

// check leaves it to the reference to say which types an op takes. A shape rule that lost one would excuse itself.
func (t *trial) check(ctx context.Context, d customdevice.Device) error {
	if t.op.Takes(t.Attrs, t.dtype) {
		err := ops.Run(ctx, d, t.run)
		if refusesType(err) {
			return nil
		}
		return err
	}
	def, err := customdevice.LookupOp(catalog.Own(t.op.Name))
	if err != nil {
		return err
	}
	if _, err := def.Infer(t.Attrs, t.types, len(t.parts)); err == nil {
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
		if t.Operands[i].Sharded {
			operands[i] = parallel.Shard(s, whole.Tensor())
		} else {
			operands[i] = ops.Const(s, whole.Tensor())
		}
	}
	want := t.op.Apply(t.Attrs, t.parts)
	results := ops.ApplyN(s, len(want[0]), catalog.Own(t.op.Name), t.Attrs, operands...)
	if err := t.compare(s, "result", results, want, t.Accuracy); err != nil {
		return err
	}
	return t.compare(s, "afterwards, operand", operands, t.parts, optest.Exact)
}

func (t *trial) compare(s *ops.Scope, role string, handles []ops.Handle, want [][]optest.Array, accuracy optest.Accuracy) error {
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

func (t *trial) near(accuracy optest.Accuracy, dtype tensor.DType) func(got, want float64) bool {
	floor := 1e-30 // so denormals may be flushed
	for _, whole := range t.wholes {
		if accuracy == optest.Summed {
			floor = max(floor, 4*math.Sqrt(float64(len(whole.Elements))))
		}
	}
	return func(got, want float64) bool {
		return accuracy != optest.Exact && math.Abs(got-want) <= tolerances[dtype]*(math.Abs(want)+floor)
	}
}

func (t *trial) tensors(replica int) (tensors []*tensor.Tensor) {
	for _, part := range t.parts[replica] {
		tensors = append(tensors, part.Tensor())
	}
	return tensors
}
