package client

import (
	"cmp"
	"context"
	"errors"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
)

// Execute implements [customdevice.Device]. It declines the ops that the worker does not know.
func (d *device) Execute(ctx context.Context, site customdevice.Site, op customdevice.Op, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	def, err := customdevice.LookupOp(op.Name)
	if err != nil || def.Foreign || op.Name == customdevice.OpUnwrap {
		return nil, cmp.Or(err, customdevice.ErrDeclined)
	}
	l, err := d.laneFor(ctx, &site, 0)
	if err != nil {
		return nil, err
	}
	if !l.conn.knows(op.Name) {
		return nil, l.conn.decline(def)
	}
	execute := &protocol.Execute{Op: op.Name, Attrs: wire.EncodeAttrs(op.Attrs)}
	for i, operand := range operands {
		own, err := d.own(l, operand)
		if errors.Is(err, errLost) && def.View && i == 0 && len(op.Results) == 1 {
			return []customdevice.Buffer{d.newBuffer(own.placement, 0, op.Results[0])}, nil
		}
		if err != nil {
			return nil, err
		}
		execute.Operands = append(execute.Operands, own.id)
	}
	results := make([]customdevice.Buffer, len(op.Results))
	for i, t := range op.Results {
		b := d.newBuffer(l.placement, l.conn.lastID.Add(1), t)
		results[i] = b
		execute.Results = append(execute.Results, &protocol.Value{Id: b.id, Type: wire.EncodeType(t, 1)})
	}
	if !wire.Fits(execute) {
		return nil, l.conn.decline(def)
	}
	if !l.conn.outbox.WaitForRoom(ctx.Done(), l.conn.ctx.Done()) {
		return nil, cmp.Or(l.conn.err(), ctx.Err())
	}
	request := l.request(&site)
	request.Kind = &protocol.Request_Execute{Execute: execute}
	if g := op.Graph(); g == nil {
		l.conn.outbox.Put(request)
	} else if !l.call(g, request) {
		return nil, customdevice.ErrDeclined
	}
	l.working = true
	d.track(results...)
	return results, nil
}

// decline leaves an op to the fallback, which runs it in the client if it cannot break it up.
func (c *connection) decline(def *customdevice.OpDef) error {
	if def.Decompose == nil && def.Kernel != nil && !def.Foreign {
		c.noteClientComputes()
	}
	return customdevice.ErrDeclined
}
