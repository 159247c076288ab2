package plugin

import (
	"context"
	"fmt"
	"unsafe"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/internal/foreign"
	"github.com/lockstep/lockstep/tensor"
)

// A device calls the plug-in only within table.Use, or once the table is closed.
type device struct {
	functions *functions
	name      customdevice.Name
	object    uintptr
	table     *foreign.Table
	programs  *customdevice.GraphCache[*program]
	queues    queues
}

func (f *functions) openDevice(index int) (customdevice.Device, error) {
	s := &status{}
	d := &device{functions: f, name: f.name(index), object: dynlib.Call(f.open, uintptr(index), uintptr(unsafe.Pointer(s)))}
	if err := s.err(); err != nil {
		return nil, fmt.Errorf("opening %s: %w", d.name.Short(), err)
	}
	d.table = foreign.NewTable(d.freeBuffer)
	d.programs = customdevice.NewGraphCache(d.freeProgram)
	return d, nil
}

func (d *device) freeBuffer(buffer uintptr) { dynlib.Call(d.functions.freeBuffer, d.object, buffer) }

func (d *device) Name() customdevice.Name { return d.name }

func (d *device) Upload(ctx context.Context, _ customdevice.Site, t *tensor.Tensor) (b customdevice.Buffer, err error) {
	err = d.table.Use(ctx, nil, func([]uintptr) (err error) {
		b, _, err = d.upload(t)
		return err
	})
	return b, err
}

// upload also returns the plug-in's name for the buffer.
func (d *device) upload(t *tensor.Tensor) (customdevice.Buffer, uintptr, error) {
	var a arguments
	defer a.Unpin()
	types := []customdevice.Type{customdevice.TypeOf(t)}
	values := a.values(types)
	results, err := d.adopt(d.move(d.functions.upload, values[0], t), values, types)
	if err != nil {
		return nil, 0, err
	}
	return results[0], values[0].buffer, nil
}

func (d *device) Download(ctx context.Context, site customdevice.Site, b customdevice.Buffer) (t *tensor.Tensor, err error) {
	err = d.table.Use(ctx, []customdevice.Buffer{b}, func(buffers []uintptr) (err error) {
		if err := d.drain(d.queues.find(site.Lane)); err != nil {
			return err
		}
		var a arguments
		defer a.Unpin()
		if t, err = tensor.Zeros(b.Type().DType, b.Type().Shape()...); err != nil {
			return err
		}
		return d.move(d.functions.download, a.value(b.Type(), buffers[0]), t)
	})
	if err != nil {
		return nil, err
	}
	return foreign.Settle(t), nil
}

func (d *device) move(function uintptr, v *value, t *tensor.Tensor) error {
	s := &status{}
	dynlib.Call(function, d.object, uintptr(unsafe.Pointer(v)), uintptr(unsafe.Pointer(unsafe.SliceData(t.Bytes()))), uintptr(unsafe.Pointer(s)))
	return s.err()
}

// takes reports whether the op is a view, or one that the plug-in is to be offered.
func (d *device) takes(def *customdevice.OpDef, op *customdevice.Op) bool {
	switch {
	case def.Collective || def.Foreign || op.Name == customdevice.OpUnwrap:
		return false
	case op.Name == customdevice.OpCall:
		return d.functions.compile != 0 && op.Graph() != nil && !op.Graph().HasCollective()
	}
	return def.View || d.functions.execute != 0
}

func (d *device) Execute(ctx context.Context, site customdevice.Site, op customdevice.Op, operands []customdevice.Buffer) (results []customdevice.Buffer, err error) {
	def, err := customdevice.LookupOp(op.Name)
	if err != nil || !d.takes(def, &op) {
		return nil, customdevice.ErrDeclined
	}
	err = d.table.Use(ctx, operands, func(buffers []uintptr) (err error) {
		switch {
		case def.View:
			results = []customdevice.Buffer{d.table.Hold(buffers[0], op.Results[0])}
		case op.Name == customdevice.OpCall:
			results, err = d.call(&site, op.Graph(), buffers)
		default:
			results, err = d.execute(&site, &op, operands, buffers)
		}
		return err
	})
	return results, err
}

func (d *device) execute(site *customdevice.Site, o *customdevice.Op, operands []customdevice.Buffer, buffers []uintptr) ([]customdevice.Buffer, error) {
	var a arguments
	defer a.Unpin()
	attrs, ok := a.attrs(o.Attrs)
	if !ok {
		return nil, customdevice.ErrDeclined
	}
	var in []*value
	for i, b := range operands {
		in = append(in, a.value(b.Type(), buffers[i]))
	}
	out := a.values(o.Results)
	call := a.op(o.Name, attrs, in, out)
	if err := d.enqueue(call, site, origin{op: o.Name, line: site.Line}); err != nil {
		return nil, err
	}
	s := &status{}
	dynlib.Call(d.functions.execute, d.object, uintptr(unsafe.Pointer(call)), uintptr(unsafe.Pointer(s)))
	return d.adopt(s.err(), out, o.Results)
}

// adopt takes the buffers that a call has made, and frees them if it failed.
func (d *device) adopt(err error, values []*value, types []customdevice.Type) (results []customdevice.Buffer, _ error) {
	for i, v := range values {
		if v.buffer != 0 {
			results = append(results, d.table.Hold(v.buffer, types[i]))
		}
	}
	if err == nil && len(results) < len(values) {
		err = tensor.Errorf(tensor.Internal, "the plug-in reported no failure, but left a result without a buffer")
	}
	if err == nil {
		return results, nil
	}
	for _, b := range results {
		d.table.Drop(b)
	}
	return nil, err
}

func (d *device) Free(b customdevice.Buffer) { d.table.Free(b) }

func (d *device) Close() error {
	if d.table.Close() {
		d.closeQueues()
		d.programs.Close()
		dynlib.Call(d.functions.close, d.object)
	}
	return nil
}
