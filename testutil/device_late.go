package testutil

import (
	"context"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/optest"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// The rule of TestDevice on collectives that one replica comes to late.

func lateRule(open func() (customdevice.Device, error)) deviceRule {
	return deviceRule{
		"a collective must wait for every replica's operands, keep them until all have read them, and finish before its results are used",
		func(ctx context.Context, d customdevice.Device) error {
			return withOthers(ctx, d, open, func(devices []customdevice.Device) error { return checkLateReplicas(ctx, devices) })
		},
	}
}

// nativeRounds is the least number of times that each replica is late for an op, if the device has collectives of its
// own. On a busy machine the others may be held up too, and one round then proves nothing.
const nativeRounds = 5

func checkLateReplicas(ctx context.Context, devices []customdevice.Device) error {
	side, rounds := leastSide, 1
	if driver.CollectiveLibrary(devices[0]) != "" { // only then does a replica reach into another's memory
		side, rounds = backlogSide(ctx, devices), nativeRounds
	}
	for late := range replicasOf(devices) {
		b := backlog{late, side}
		err := b.over(devices, func(pd *parallel.Device) error { return checkLateOps(ctx, pd, b, rounds) })
		if err != nil {
			return err
		}
	}
	return nil
}

func checkLateOps(ctx context.Context, pd *parallel.Device, b backlog, rounds int) error {
	for _, op := range optest.All() {
		if !op.Collective {
			continue
		}
		def, err := customdevice.LookupOp(catalog.Own(op.Name))
		if err != nil {
			return err
		}
		if !def.Collective || def.Operands == 0 { // a barrier leaves no value to check
			continue
		}
		if err := checkLateOp(ctx, pd, b, op, rounds); err != nil {
			return err
		}
	}
	return nil
}

func checkLateOp(ctx context.Context, pd *parallel.Device, b backlog, op *optest.Op, rounds int) error {
	replicas := customdevice.Replicas(pd)
	cases := op.Cases(replicas)
	random := rand.New(rand.NewPCG(uint64(crc32.ChecksumIEEE([]byte(op.Name))), uint64(b.late)))
	for round := range max(len(cases), rounds) {
		progressed(ctx)
		t := newTrial(op, withRareValues(cases[round%len(cases)]), tensor.Float32, replicas, random)
		err := ops.Run(ctx, pd, func(s *ops.Scope) error { return t.runLate(s, b) })
		if err != nil && !refusesType(err) {
			call := logging.Entry{Name: op.Name, Attrs: t.Attrs, Operands: t.types}
			return fmt.Errorf("in %v, with replica %d of %d late: %w", call, b.late, replicas, err)
		}
	}
	return nil
}

// withRareValues draws the case's floats from so many that neither fresh memory nor an earlier round's holds them.
func withRareValues(c optest.Case) optest.Case {
	operands := make([]optest.Operand, len(c.Operands))
	for i, o := range c.Operands {
		if o.DType == 0 {
			o.Values = func(random *rand.Rand, dtype tensor.DType) uint64 { return optest.FromFloat(dtype, 1+random.Float64()) }
		}
		operands[i] = o
	}
	c.Operands = operands
	return c
}

// runLate runs the trial's collective behind a backlog. Nothing waits between the uploads and the comparison.
func (t *trial) runLate(s *ops.Scope, b backlog) error {
	// An upload may wait for the queue, so all come first. Floats go up halved: no memory holds them until they are computed.
	uploads := make([]ops.Handle, len(t.wholes))
	for i, whole := range t.wholes {
		uploads[i] = parallel.Shard(s, halveFloats(whole.Tensor()))
	}
	want := t.op.Apply(t.Attrs, t.parts)

	b.queue(s)
	operands := slices.Clone(uploads)
	for i, x := range uploads {
		if x.Type().DType.IsFloat() {
			operands[i] = ops.Add(s, x, x)
		}
	}
	results := ops.ApplyN(s, len(want[0]), catalog.Own(t.op.Name), t.Attrs, operands...)

	// The early replicas go on at once. They overwrite the memory of their operands, and then use the results.
	for i, x := range uploads {
		if x.Type().DType.IsFloat() {
			operands[i].Release()
			overwriteFreed(s, x)
		}
	}
	copies := make([]ops.Handle, len(results))
	for i, result := range results {
		copies[i] = ops.Neg(s, ops.Neg(s, result))
	}

	if err := t.compare(s, "result", results, want, t.Accuracy); err != nil {
		return err
	}
	return t.compare(s, "as the next op read it, result", copies, want, t.Accuracy)
}

func halveFloats(t *tensor.Tensor) *tensor.Tensor {
	values, _ := tensor.View[float32](t) // indices have none
	for i := range values {
		values[i] /= 2
	}
	return t
}

// overwriteFreed fills several buffers of x's size, in case the allocator has others to hand out first.
func overwriteFreed(s *ops.Scope, x ops.Handle) {
	for range 4 {
		ops.Neg(s, x)
	}
}
