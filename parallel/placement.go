package parallel

import (
	"context"
	"errors"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/invalid"
)

// distribute executes Pack, Shard and Transfer, which give each component something from outside the device.
func (d *Device) distribute(ctx context.Context, site *customdevice.Site, op customdevice.Op, operands []customdevice.Buffer) (_ []customdevice.Buffer, err error) {
	want := 1
	if op.Name == customdevice.OpPack {
		want = len(d.components)
	}
	if len(operands) != want || len(op.Results) != 1 {
		return nil, invalid.Argument("the op takes %d operands here, not %d, and has one result", want, len(operands))
	}
	switch op.Name {
	case customdevice.OpShard:
		operands, err = d.shards(operands[0], op.Results[0])
	case customdevice.OpTransfer:
		operands = slices.Repeat(operands, len(d.components))
	}
	if err != nil {
		return nil, err
	}
	return d.place(ctx, site, op, operands)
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
func (d *Device) place(ctx context.Context, site *customdevice.Site, op customdevice.Op, parts []customdevice.Buffer) ([]customdevice.Buffer, error) {
	l, err := d.begin(site, &driver.Op{Op: op})
	if err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(parts, isNotHost) {
		l.call.places = true
		if d.storesOnce(op) {
			l.call.meeting = l.newMeeting()
		}
		l.futures = append(l.futures, l.stream.Literal(func(i int) customdevice.Buffer { return parts[i] }))
		return l.push(ctx)
	}
	// A queue could not keep another device's buffers alive.
	if err := l.stream.Flush(ctx); err != nil {
		return nil, err
	}
	results := l.newTensors(op.Results)
	for i := range d.components {
		if err := l.fill(ctx, i, op, parts[i]); err != nil {
			site.Step.Fail(err)
			d.Free(results[0])
			return nil, err
		}
	}
	return results, nil
}

// storesOnce reports whether the value that op places is one that the union shares.
func (d *Device) storesOnce(op customdevice.Op) bool {
	return d.union != nil && areMirrored(op.Results) && isLarge(nil, op.Results)
}

// fill gives the lane's new value its part on a component. The first member of the union does that for all, if they share it.
func (l *lane) fill(ctx context.Context, i int, op customdevice.Op, part customdevice.Buffer) error {
	d, c := l.device, &l.device.components[i]
	shared := c.member >= 0 && d.storesOnce(op)
	if shared && c.member > 0 {
		return nil
	}
	made, err := c.receive(ctx, l.direct(i), op, part)
	if err != nil {
		return err
	}
	if !shared {
		d.streams.Fill(l.futures[0], i, made[0])
		return nil
	}
	defer c.Free(made[0])
	each, err := d.union.Adopt(ctx, made[0])
	if due, ok := errors.AsType[*driver.MemberError](err); ok {
		i = d.componentOf(due.Member)
	}
	if err != nil {
		return l.Blame(i, &l.call, err)
	}
	for j, other := range d.components {
		if other.member >= 0 {
			d.streams.Fill(l.futures[0], j, each[other.member][0])
		}
	}
	return nil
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

func (d *Device) unpack(ctx context.Context, site *customdevice.Site, op customdevice.Op, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	if len(operands) != 1 || len(op.Results) != len(d.components) {
		return nil, invalid.Argument("the op takes one operand, and has one result for each of the %d components", len(d.components))
	}
	t, err := d.own(operands[0])
	if err != nil {
		return nil, err
	}
	l, err := d.settled(ctx, site)
	if err != nil {
		return nil, err
	}
	var parts []customdevice.Buffer
	for i := range d.components {
		part, err := l.unwrap(ctx, t, i, op.Results[i:i+1])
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
func (l *lane) unwrap(ctx context.Context, t *Tensor, i int, results []customdevice.Type) ([]customdevice.Buffer, error) {
	part, err := l.device.streams.Part(&t.future, i)
	if err != nil {
		return nil, err
	}
	op := customdevice.Op{Name: customdevice.OpUnwrap, Results: results}
	return l.device.components[i].Execute(ctx, l.direct(i), op, []customdevice.Buffer{part})
}
