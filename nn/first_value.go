package nn

import (
	"context"
	"hash/fnv"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/clone"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// firstValue takes a variable's value from the source or, if it is not there, from its initializer.
func (b *Builder) firstValue(name string, initialize Initializer, dtype tensor.DType, shape tensor.Shape) (*tensor.Tensor, error) {
	size, err := shape.Bytes(dtype)
	if err != nil { // it is left to Fill, whose error names the line
		return b.initialized(name, initialize, dtype, shape)
	}
	first, err := b.source.read(b.ctx, name, b.mayBeNew, checkRoom(b.device, int64(size)), func(w *variable.Weights) (*tensor.Tensor, error) {
		return w.Read(name, dtype, shape...)
	})
	if first != nil || err != nil {
		return first, err
	}
	return b.initialized(name, initialize, dtype, shape)
}

// initialized runs an initializer on the host, so that the value is the same for any device.
func (b *Builder) initialized(name string, initialize Initializer, dtype tensor.DType, shape tensor.Shape) (*tensor.Tensor, error) {
	host := &lazyHost{}
	var first ops.Handle
	err := ops.Run(b.ctx, host, func(s *ops.Scope) error {
		value := ops.Fill(s, dtype, 0, shape...)
		if initialize != nil {
			value = initialize(s, value)
		}
		first = s.Keep(ops.Copy(s, value))
		return nil
	}, b.seedFor(name))
	if err != nil {
		return nil, err
	}
	defer first.Release()
	host.handsOver.Store(true)
	return first.Read(b.ctx)
}

func (b *Builder) seedFor(name string) ops.Option {
	hash := fnv.New64a()
	hash.Write([]byte(name))
	return ops.WithSeed(b.seed, hash.Sum64())
}

// checkRoom refuses a value that a CPU device at or beneath d would, before it is made.
func checkRoom(d customdevice.Device, size int64) error {
	if topology, ok := customdevice.Find[customdevice.Topology](d); ok {
		sharing := map[any]int64{}
		for _, component := range topology.Components() {
			sharing[driver.MemoryOf(component)]++
		}
		for _, component := range topology.Components() {
			part := size
			if memory := driver.MemoryOf(component); memory != nil {
				part /= sharing[memory]
			}
			if err := checkRoom(component, part); err != nil {
				return err
			}
		}
	}
	own, ok := customdevice.Find[*cpu.Device](d)
	if !ok || own == nil {
		return nil
	}
	if m := own.Memory(); size > m.Limit-m.InUse {
		return tensor.Errorf(tensor.ResourceExhausted, "%s cannot allocate %d bytes with %d in use and a limit of %d; use a smaller model, or raise cpu.WithMemoryLimit",
			own.Name().Short(), size, m.InUse, m.Limit)
	}
	return nil
}

// A lazyHost runs the host kernels, as a CPU device does, but puts off elementwise ops and fills until their step ends.
// By then it knows which values nobody holds, and writes over those. So zeros, the random values drawn in their shape, and
// the scaled result are all one tensor.
type lazyHost struct {
	customdevice.Base
	handsOver atomic.Bool // the next download is the first value itself, and no copy

	mu      sync.Mutex // guards pending, and the fields of the cells
	pending []func() error
}

// A cell is the memory of a value and of its views.
type cell struct {
	data    []byte // nil until the op has run
	holders int    // buffers that are not freed, and operands of pending ops
}

type lazyBuffer struct {
	typ customdevice.Type
	*cell
}

func (b *lazyBuffer) Type() customdevice.Type { return b.typ }

func (b *lazyBuffer) tensor() (*tensor.Tensor, error) {
	return tensor.WrapBytes(b.typ.DType, b.typ.Shape(), b.data)
}

func (*lazyHost) Name() customdevice.Name { return customdevice.LocalName("CPU", 0) }

func (*lazyHost) Upload(_ context.Context, _ customdevice.Site, t *tensor.Tensor) (customdevice.Buffer, error) {
	own, err := clone.Tensor(t)
	if err != nil {
		return nil, err
	}
	return &lazyBuffer{customdevice.TypeOf(t), &cell{own.Bytes(), 1}}, nil
}

func (h *lazyHost) Download(ctx context.Context, site customdevice.Site, b customdevice.Buffer) (*tensor.Tensor, error) {
	if err := h.Wait(ctx, site); err != nil {
		return nil, err
	}
	own := b.(*lazyBuffer)
	t, err := own.tensor()
	if err != nil {
		return nil, err
	}
	if !h.handsOver.Swap(false) {
		return clone.Tensor(t)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	own.holders++ // for good, since the initializer may have kept a handle to it
	return t, nil
}

func (h *lazyHost) Execute(ctx context.Context, site customdevice.Site, op customdevice.Op, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	def, err := customdevice.LookupOp(op.Name)
	if err != nil {
		return nil, err
	}
	if def.Foreign || def.Kernel == nil && !def.View {
		return nil, customdevice.ErrDeclined
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if def.View {
		source := operands[0].(*lazyBuffer)
		source.holders++
		return []customdevice.Buffer{&lazyBuffer{op.Results[0], source.cell}}, nil
	}
	var results []customdevice.Buffer
	for _, t := range op.Results {
		results = append(results, &lazyBuffer{t, &cell{holders: 1}})
	}
	buffers := slices.Concat(operands, results)
	for _, b := range operands {
		b.(*lazyBuffer).holders++
	}
	h.pending = append(h.pending, func() error { return runKernel(ctx, site, def, op, buffers) })
	if overwrites(op) {
		return results, nil
	}
	if err := h.flush(); err != nil {
		return nil, err
	}
	return results, nil
}

// overwrites reports whether an op's result may lie where an operand of its type does. No such op fails on its values.
func overwrites(op customdevice.Op) bool {
	if len(op.Results) != 1 {
		return false
	}
	record := catalog.Of(op.Name)
	return record.Source || record.Loop != nil && !record.Loop.MayFail(op.Results[0].DType)
}

// runKernel takes the op's operands and then its results.
func runKernel(ctx context.Context, site customdevice.Site, def *customdevice.OpDef, op customdevice.Op, buffers []customdevice.Buffer) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	count := len(buffers) - len(op.Results)
	tensors := make([]*tensor.Tensor, len(buffers))
	var unheld []byte
	for i, buffer := range buffers {
		b := buffer.(*lazyBuffer)
		switch {
		case i < count:
			b.holders--
			if b.holders == 0 && overwrites(op) && b.typ.Fits(op.Results[0]) {
				unheld = b.data
			}
		case unheld != nil:
			b.data = unheld
		default:
			zeros, err := tensor.Zeros(b.typ.DType, b.typ.Shape()...)
			if err != nil {
				return err
			}
			b.data = zeros.Bytes()
		}
		var err error
		tensors[i], err = b.tensor()
		if err != nil {
			return err
		}
	}
	return def.Kernel(ctx, site, op.Attrs, tensors[:count:count], tensors[count:])
}

func (h *lazyHost) Wait(context.Context, customdevice.Site) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.flush()
}

// flush needs the mutex.
func (h *lazyHost) flush() error {
	pending := h.pending
	h.pending = nil
	for i, run := range pending {
		pending[i] = nil
		if err := run(); err != nil {
			return err
		}
	}
	return nil
}

func (h *lazyHost) Free(b customdevice.Buffer) {
	h.mu.Lock()
	defer h.mu.Unlock()
	b.(*lazyBuffer).holders--
}
