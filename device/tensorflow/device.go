package tensorflow

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/foreign"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// A device's buffers are eager tensor handles. Each call returns once TensorFlow has taken it.
type device struct {
	customdevice.Base
	context   *eagerContext
	name      customdevice.Name
	placement *byte // TensorFlow's name for it
	table     *foreign.Table
}

func (d *device) Name() customdevice.Name { return d.name }

func (d *device) Upload(ctx context.Context, _ customdevice.Site, t *tensor.Tensor) (customdevice.Buffer, error) {
	results, err := d.emit(ctx, nil, []customdevice.Type{customdevice.TypeOf(t)}, func(e *emitter) []value { return []value{e.upload(t)} })
	if err != nil {
		return nil, err
	}
	return results[0], nil
}

func (d *device) Download(ctx context.Context, _ customdevice.Site, b customdevice.Buffer) (t *tensor.Tensor, err error) {
	_, err = d.emit(ctx, []customdevice.Buffer{b}, nil, func(e *emitter) []value {
		t = e.download(e.in[0], e.types[0])
		return nil
	})
	return t, err
}

func (d *device) Execute(ctx context.Context, site customdevice.Site, op customdevice.Op, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	translate := translations[op.Name]
	if def, err := customdevice.LookupOp(op.Name); err == nil && def.View {
		translate = one(view)
	}
	if translate == nil {
		return nil, customdevice.ErrDeclined
	}
	results, err := d.emit(ctx, operands, op.Results, func(e *emitter) []value {
		e.Attrs, e.replica = op.Attrs, site.Replica
		return translate(e)
	})
	if lacksKernel(err) { // nothing has happened then
		return nil, customdevice.ErrDeclined
	}
	return results, err
}

// lacksKernel reports whether TensorFlow has none for an op's types, its number of axes or its device. For the device it
// has no code, only words. Its soft placement would run the op on a CPU too, but no [customdevice.Fallback] would know.
func lacksKernel(err error) bool {
	if errors.Is(err, tensor.InvalidArgument) {
		return strings.Contains(err.Error(), "TensorFlow: Could not satisfy")
	}
	return errors.Is(err, tensor.NotFound) || errors.Is(err, tensor.Unimplemented)
}

// maxAxes keeps clear of the 254 past which TensorFlow ends the process.
const maxAxes = 250

// emit keeps the handles that body returns, and frees the others that it made.
func (d *device) emit(ctx context.Context, operands []customdevice.Buffer, types []customdevice.Type, body func(*emitter) []value) (results []customdevice.Buffer, err error) {
	if slices.ContainsFunc(types, func(t customdevice.Type) bool { return len(t.Shape()) > maxAxes }) {
		return nil, invalid.Argument("TensorFlow takes at most %d axes; reshape the value", maxAxes)
	}
	err = d.table.Use(ctx, operands, func(objects []uintptr) error {
		e := &emitter{status: d.context.newStatus(), device: d, out: types}
		defer e.finish()
		for i, object := range objects {
			e.in, e.types = append(e.in, value(object)), append(e.types, operands[i].Type())
		}
		for i, v := range body(e) {
			if e.err == nil {
				results, e.made = append(results, d.table.Hold(uintptr(v), types[i])), slices.DeleteFunc(e.made, func(other value) bool { return other == v })
			}
		}
		return e.err
	})
	return results, err
}

func (d *device) Free(b customdevice.Buffer) { d.table.Free(b) }

func (d *device) Close() error {
	if d.table.Close() {
		d.context.release()
	}
	return nil
}
