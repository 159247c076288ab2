package parallel

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
)

// distribute executes Pack, Shard and Transfer, which give each component something from outside the device.
func (d *Device) distribute(ctx context.Context, c *call, operands []customdevice.Buffer) (_ []customdevice.Buffer, err error) {
	want := 1
	if c.op.Name == customdevice.OpPack {
		want = len(d.components)
	}
	if len(operands) != want || len(c.op.Results) != 1 {
		return nil, invalid.Argument("the op takes %d operands here, not %d, and has one result", want, len(operands))
	}
	switch c.op.Name {
	case customdevice.OpShard:
		operands, err = d.shards(operands[0], c.op.Results[0])
	case customdevice.OpTransfer:
		operands = slices.Repeat(operands, len(d.components))
	}
	if err != nil {
		return nil, err
	}
	c.places = true
	return d.place(ctx, c, operands)
}

// shards returns each component's rows of the data.
func (d *Device) shards(data customdevice.Buffer, sharded customdevice.Type) (parts []customdevice.Buffer, _ error) {
	host, ok := data.(customdevice.Host)
	if !ok {
		return nil, invalid.Argument("only data on the host can be sharded")
	}
	rowsOf := func(start, stop int) (rows int) {
		for replica := start; replica < stop; replica++ {
			rows += sharded.ShapeOn(replica)[0]
		}
		return rows
	}
	next := rowsOf(0, d.components[0].start)
	for _, c := range d.components {
		start := next
		next += rowsOf(c.start, c.stop)
		rows, err := host.Tensor.Rows(start, next)
		if err != nil {
			return nil, err
		}
		parts = append(parts, customdevice.Host{Tensor: rows})
	}
	return parts, nil
}

func isNotHost(b customdevice.Buffer) bool {
	_, onHost := b.(customdevice.Host)
	return !onHost
}

// place makes one value from a Host or Foreign part for each component.
func (d *Device) place(ctx context.Context, c *call, parts []customdevice.Buffer) ([]customdevice.Buffer, error) {
	f, err := d.begin(c)
	if err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(parts, isNotHost) {
		f.futures = append(f.futures, f.stream.Literal(func(i int) customdevice.Buffer { return parts[i] }))
		return f.push(ctx, c)
	}
	// A queue could not keep another device's buffers alive.
	if err := f.stream.Flush(ctx); err != nil {
		return nil, err
	}
	results := f.newTensors(c.op.Results)
	for i := range d.components {
		made, err := d.components[i].receive(ctx, f.direct(i, &c.site), c.op, parts[i])
		if err != nil {
			c.site.Step.Fail(err)
			d.Free(results[0])
			return nil, err
		}
		d.streams.Fill(f.futures[0], i, made[0])
	}
	return results, nil
}

// receive brings a component its part of a value that op places.
func (c *component) receive(ctx context.Context, site customdevice.Site, op customdevice.Op, part customdevice.Buffer) ([]customdevice.Buffer, error) {
	host, onHost := part.(customdevice.Host)
	if onHost && (op.Name != customdevice.OpShard || !c.nested) {
		b, err := c.Upload(ctx, site, host.Tensor)
		return []customdevice.Buffer{b}, err
	}
	op = op.Part(c.start, c.stop)
	if !onHost {
		op.Name, op.Attrs = customdevice.OpTransfer, customdevice.Attrs{"mirror": op.Attrs.Bool("mirror")}
	}
	return c.Execute(ctx, site, op, []customdevice.Buffer{part})
}

func (d *Device) unpack(ctx context.Context, c *call, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	if len(operands) != 1 || len(c.op.Results) != len(d.components) {
		return nil, invalid.Argument("the op takes one operand, and has one result for each of the %d components", len(d.components))
	}
	t, err := d.own(operands[0])
	if err != nil {
		return nil, err
	}
	f, err := d.settled(ctx, &c.site)
	if err != nil {
		return nil, err
	}
	var parts []customdevice.Buffer
	for i := range d.components {
		part, err := f.unwrap(ctx, c, t, i)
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

// unwrap returns t's part on a component, as a Foreign.
func (f *fanOut) unwrap(ctx context.Context, c *call, t *Tensor, i int) ([]customdevice.Buffer, error) {
	part, err := f.device.streams.Part(&t.future, i)
	if err != nil {
		return nil, err
	}
	op := customdevice.Op{Name: customdevice.OpUnwrap, Results: c.op.Results[i : i+1]}
	return f.device.components[i].Execute(ctx, f.direct(i, &c.site), op, []customdevice.Buffer{part})
}
