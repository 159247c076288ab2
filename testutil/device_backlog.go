package testutil

import (
	"context"
	"slices"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// A backlog is work that makes one replica late: a chain of products and sums of a square matrix. That replica gets both
// more ops and larger ones, so it is late whether its device takes time for each call or for its arithmetic.
type backlog struct {
	late int // the replica
	side int // of its matrix; the others' have one element
}

const (
	chainLength         = 16 // of the products, and again of the sums
	leastSide, mostSide = 64, 4096

	// backlogTime outlasts a scheduler's time slice, so the early replicas get ahead even if all share one core.
	backlogTime = 10 * time.Millisecond
)

// over calls f with a parallel device over devices, for whose steps [backlog.queue] works.
func (b backlog) over(devices []customdevice.Device, f func(*parallel.Device) error) error {
	components := make([]customdevice.Device, len(devices))
	start := 0
	for i, d := range devices {
		stop := start + customdevice.Replicas(d)
		components[i] = d
		if start <= b.late && b.late < stop {
			components[i] = customdevice.Intercept(d, b.lengthen)
		}
		start = stop
	}
	return beside(components[0], components[1:], f)
}

// queue uploads the matrix, and then queues the work on it. A lane keeps its order, so all later ops are behind that.
func (b backlog) queue(s *ops.Scope) {
	matrices := slices.Repeat([]*tensor.Tensor{uniformMatrix(1)}, customdevice.Replicas(s.Device()))
	matrices[b.late] = uniformMatrix(b.side)
	m := parallel.PackReplicas(s, matrices...)
	product := ops.MatMul(s, m, m)
	ops.Add(s, product, m).Release() // which is still pending if fallback has had to wait for the product
	product.Release()
	m.Release()
}

// uniformMatrix is its own square, so a chain of products neither overflows nor comes to zeros that a kernel might skip.
func uniformMatrix(side int) *tensor.Tensor {
	m, _ := tensor.Wrap(slices.Repeat([]float32{1 / float32(side)}, side*side), side, side) // the shape fits the values
	return m
}

// lengthen repeats each op of the backlog on its own result. A program cannot, since all replicas get the same ops.
func (b backlog) lengthen(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
	results, err := next(ctx, call)
	if !b.includes(call) {
		return results, err
	}
	for link := 1; link < chainLength && err == nil; link++ {
		previous := results[0]
		call.Operands = []customdevice.Buffer{previous, call.Operands[1]}
		results, err = next(ctx, call)
		free(ctx, next, previous)
	}
	return results, err
}

// includes knows the backlog's ops by their size, which no operand of a collective comes near.
func (b backlog) includes(call customdevice.Call) bool {
	if call.Op.Name != "MatMul" && call.Op.Name != "Add" {
		return false
	}
	return call.Op.Results[0].ShapeOn(b.late - call.Site.Replica).Equal(tensor.Shape{b.side, b.side})
}

// backlogSide returns the side at which a backlog takes the devices about backlogTime.
func backlogSide(ctx context.Context, devices []customdevice.Device) int {
	if !clockRuns() {
		return leastSide
	}
	for side := leastSide; side < mostSide; side += side / 4 { // which doubles the work
		enough, err := backlog{0, side}.takesLongEnough(ctx, devices)
		if err != nil {
			// It may be out of memory. Any other failure comes again when the rule is checked.
			return max(side/2, leastSide)
		}
		if enough {
			return side
		}
	}
	return mostSide
}

// takesLongEnough goes by the fastest of many runs, since the first may compile a kernel, and any may lose its core.
func (b backlog) takesLongEnough(ctx context.Context, devices []customdevice.Device) (enough bool, err error) {
	err = b.over(devices, func(pd *parallel.Device) error {
		for range 20 {
			progressed(ctx)
			start := time.Now()
			err := ops.Run(ctx, pd, func(s *ops.Scope) error { b.queue(s); return nil })
			if err != nil || time.Since(start) < backlogTime {
				return err
			}
		}
		enough = true
		return nil
	})
	return enough, err
}

// clockRuns is false under testing/synctest, where arithmetic takes no time.
func clockRuns() bool {
	start := time.Now()
	for range 1 << 20 {
		if time.Since(start) > 0 {
			return true
		}
	}
	return false
}

func replicasOf(devices []customdevice.Device) (total int) {
	for _, d := range devices {
		total += customdevice.Replicas(d)
	}
	return total
}
