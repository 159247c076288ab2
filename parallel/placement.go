package parallel

import (
	"context"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// distribute executes Pack, Shard and Transfer, which give each component something from outside the device.
func (d *Device) distribute(ctx context.Context, site *customdevice.Site, op customdevice.Op, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	want := 1
	if op.Name == customdevice.OpPack {
		want = len(d.components)
	}
	if len(operands) != want || len(op.Results) != 1 {
		return nil, invalid.Argument("the op takes %d operands here, not %d, and has one result", want, len(operands))
	}
	nextRow := 0
	for replica := 0; op.Name == customdevice.OpShard && replica < d.components[0].start; replica++ {
		nextRow += op.Results[0].ShapeOn(replica)[0]
	}
	return d.onEach(site, op.Name, op.Results, func(_ *fanOut, i int, site *customdevice.Site) ([]customdevice.Buffer, error) {
		c, operand := &d.components[i], operands[i%want]
		results := op.Part(c.start, c.stop).Results
		host, onHost := operand.(customdevice.Host)
		switch {
		case op.Name == customdevice.OpShard && onHost:
			return c.shard(ctx, *site, host.Tensor, &nextRow, results)
		case op.Name == customdevice.OpShard:
			return nil, invalid.Argument("only data on the host can be sharded")
		case onHost:
			return c.upload(ctx, *site, host.Tensor)
		}
		transfer := customdevice.Op{Name: customdevice.OpTransfer, Attrs: customdevice.Attrs{"mirror": op.Attrs.Bool("mirror")}, Results: results}
		return c.Execute(ctx, *site, transfer, []customdevice.Buffer{operand})
	})
}

func (c *component) upload(ctx context.Context, site customdevice.Site, t *tensor.Tensor) ([]customdevice.Buffer, error) {
	b, err := c.Upload(ctx, site, t)
	return []customdevice.Buffer{b}, err
}

// shard gives the component its rows of t, which begin at *next, and moves that past them.
func (c *component) shard(ctx context.Context, site customdevice.Site, t *tensor.Tensor, next *int, results []customdevice.Type) ([]customdevice.Buffer, error) {
	start := *next
	for replica := range c.stop - c.start {
		*next += results[0].ShapeOn(replica)[0]
	}
	rows, err := t.Rows(start, *next)
	switch {
	case err != nil:
		return nil, err
	case c.nested:
		return c.Execute(ctx, site, customdevice.Op{Name: customdevice.OpShard, Results: results}, []customdevice.Buffer{customdevice.Host{Tensor: rows}})
	}
	return c.upload(ctx, site, rows)
}

func (d *Device) unpack(ctx context.Context, site *customdevice.Site, op customdevice.Op, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	if len(operands) != 1 || len(op.Results) != len(d.components) {
		return nil, invalid.Argument("the op takes one operand, and has one result for each of the %d components", len(d.components))
	}
	t, err := d.own(operands[0])
	if err != nil {
		return nil, err
	}
	f, err := d.settled(ctx, site)
	if err != nil {
		return nil, err
	}
	var parts []customdevice.Buffer
	for i, c := range d.components {
		part, err := c.Execute(ctx, *f.site(i, site), customdevice.Op{Name: customdevice.OpUnwrap, Results: op.Results[i : i+1]}, t.parts[i:i+1])
		if err != nil {
			for j, made := range parts {
				d.devices[j].Free(made.(customdevice.Foreign).Buffer)
			}
			return nil, err
		}
		parts = append(parts, part...)
	}
	return parts, nil
}
