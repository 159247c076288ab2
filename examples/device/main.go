// Device is a whole new device. It has memory of its own and three float32 ops; fallback supplies all the others,
// so it can train a model, and passes testutil.TestDevice.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"sync"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// A toy stands for an accelerator: its buffers are numbers that name blocks of its memory.
type toy struct {
	customdevice.Base // it computes on the spot, so it has nothing to do in Wait
	index             int

	mu     sync.Mutex // calls on different lanes may overlap
	blocks map[int]*tensor.Tensor
	last   int
}

type buffer struct {
	block int
	typ   customdevice.Type
}

func (b buffer) Type() customdevice.Type { return b.typ }

func newToy(index int) *toy { return &toy{index: index, blocks: map[int]*tensor.Tensor{}} }

func (d *toy) Name() customdevice.Name { return customdevice.LocalName("TOY", d.index) }

func (d *toy) Upload(_ context.Context, _ customdevice.Site, t *tensor.Tensor) (customdevice.Buffer, error) {
	return d.store(t.Clone()), nil
}

func (d *toy) Download(_ context.Context, _ customdevice.Site, b customdevice.Buffer) (*tensor.Tensor, error) {
	return d.load(b).Clone(), nil
}

func (d *toy) Free(b customdevice.Buffer) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.blocks, b.(buffer).block)
}

func (d *toy) store(t *tensor.Tensor) customdevice.Buffer {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.last++
	d.blocks[d.last] = t
	return buffer{d.last, customdevice.TypeOf(t)}
}

func (d *toy) load(b customdevice.Buffer) *tensor.Tensor {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.blocks[b.(buffer).block]
}

var arithmetic = map[string]func(a, b float32) float32{
	"Add": func(a, b float32) float32 { return a + b },
	"Sub": func(a, b float32) float32 { return a - b },
	"Mul": func(a, b float32) float32 { return a * b },
}

// Execute gets ops that have been checked already. It takes the easy cases, and declines the rest.
func (d *toy) Execute(_ context.Context, _ customdevice.Site, op customdevice.Op, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	f := arithmetic[op.Name]
	if f == nil || op.Results[0].DType != tensor.Float32 || !operands[0].Type().Fits(operands[1].Type()) {
		return nil, customdevice.ErrDeclined
	}
	result := d.load(operands[0]).Clone()
	a, errA := tensor.View[float32](result)
	b, errB := tensor.View[float32](d.load(operands[1]))
	if err := errors.Join(errA, errB); err != nil {
		return nil, err
	}
	for i := range a {
		a[i] = f(a[i], b[i])
	}
	return []customdevice.Buffer{d.store(result)}, nil
}

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	counted, err := customdevice.NewFallback(newToy(0))
	if err != nil {
		return err
	}
	device, err := parallel.New([]customdevice.Device{counted, newToy(1)})
	if err != nil {
		return err
	}
	defer device.Close()
	sum, err := ops.Eval(ctx, device, func(s *ops.Scope) ops.Handle {
		x := parallel.Shard(s, []float32{1, 2, 3})
		return parallel.Sum(s, ops.MulAdd(s, x, x, x))
	})
	fmt.Printf("%v\n%+v\n", sum, counted.Counts())
	return err
}
