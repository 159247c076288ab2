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

type device struct {
	customdevice.Base
	functions *functions
	name      customdevice.Name
	object    uintptr
	table     *foreign.Table
}

func (f *functions) openDevice(index int) (customdevice.Device, error) {
	s := &status{}
	d := &device{functions: f, name: f.name(index), object: dynlib.Call(f.open, uintptr(index), uintptr(unsafe.Pointer(s)))}
	if err := s.err(); err != nil {
		return nil, fmt.Errorf("opening %s: %w", d.name.Short(), err)
	}
	d.table = foreign.NewTable(d.freeBuffer)
	return d, nil
}

func (d *device) freeBuffer(buffer uintptr) { dynlib.Call(d.functions.freeBuffer, d.object, buffer) }

func (d *device) Name() customdevice.Name { return d.name }

func (d *device) Upload(ctx context.Context, _ customdevice.Site, t *tensor.Tensor) (b customdevice.Buffer, err error) {
	err = d.table.Use(ctx, nil, func([]uintptr) error {
		var a arguments
		defer a.Unpin()
		types := []customdevice.Type{customdevice.TypeOf(t)}
		v := a.value(types[0], 0)
		results, err := d.adopt(d.move(d.functions.upload, v, t), []*value{v}, types)
		if err == nil {
			b = results[0]
		}
		return err
	})
	return b, err
}

func (d *device) Download(ctx context.Context, _ customdevice.Site, b customdevice.Buffer) (t *tensor.Tensor, err error) {
	err = d.table.Use(ctx, []customdevice.Buffer{b}, func(buffers []uintptr) (err error) {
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

func (d *device) Execute(ctx context.Context, site customdevice.Site, op customdevice.Op, operands []customdevice.Buffer) (results []customdevice.Buffer, err error) {
	def, err := customdevice.LookupOp(op.Name)
	if err != nil || def.Collective || def.Foreign || op.Name == customdevice.OpUnwrap || !def.View && d.functions.execute == 0 {
		return nil, customdevice.ErrDeclined
	}
	err = d.table.Use(ctx, operands, func(buffers []uintptr) (err error) {
		if def.View {
			results = []customdevice.Buffer{d.table.Hold(buffers[0], op.Results[0])}
		} else {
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
	var in, out []*value
	for i, b := range operands {
		in = append(in, a.value(b.Type(), buffers[i]))
	}
	for _, t := range o.Results {
		out = append(out, a.value(t, 0))
	}
	s, call := &status{}, &op{
		uint64(unsafe.Sizeof(op{})), pinned(&a, dynlib.CString(o.Name)),
		pinned(&a, unsafe.SliceData(attrs)), pinned(&a, unsafe.SliceData(in)), pinned(&a, unsafe.SliceData(out)),
		int32(len(attrs)), int32(len(in)), int32(len(out)), int32(site.Replica), int32(site.Replicas),
	}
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
		dynlib.Call(d.functions.close, d.object)
	}
	return nil
}
