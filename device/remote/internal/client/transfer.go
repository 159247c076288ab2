package client

import (
	"context"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/internal/foreign"
	"github.com/lockstep/lockstep/tensor"
)

func (d *device) Upload(ctx context.Context, site customdevice.Site, t *tensor.Tensor) (customdevice.Buffer, error) {
	l, err := d.laneFor(ctx, &site, len(t.Bytes()))
	if err != nil {
		return nil, err
	}
	b := d.newBuffer(l.placement, l.conn.lastID.Add(1), customdevice.TypeOf(t))
	upload := l.request(&site)
	l.working = true
	upload.Kind = &protocol.Request_Upload{Upload: &protocol.Value{Id: b.id, Type: wire.EncodeType(b.typ, 1)}}
	err = l.conn.send(ctx, upload)
	for rest := t.Bytes(); err == nil && len(rest) > 0; rest = rest[min(len(rest), wire.ChunkBytes):] {
		// A copy, since a lost connection ends the wait before the outbox is done.
		chunk := &protocol.Chunk{Id: b.id, Data: ccl.NewFrame(min(len(rest), wire.ChunkBytes)).Bytes}
		copy(chunk.Data, rest)
		err = l.conn.send(ctx, &protocol.Request{Lane: l.id, Kind: &protocol.Request_Chunk{Chunk: chunk}})
	}
	if err != nil {
		site.Step.Fail(err) // the worker may have a part of the upload
		d.Free(b)
		return nil, err
	}
	d.track(b)
	return b, nil
}

func (d *device) Download(ctx context.Context, site customdevice.Site, b customdevice.Buffer) (*tensor.Tensor, error) {
	l, err := d.laneFor(ctx, &site, 0)
	if err != nil {
		return nil, err
	}
	own, err := d.own(l, b)
	if err != nil {
		return nil, err
	}
	t, err := tensor.Zeros(own.typ.DType, own.typ.Shape()...)
	if err != nil {
		return nil, err
	}
	download := l.request(&site)
	download.Kind = &protocol.Request_Download{Download: own.id}
	if err := l.await(ctx, download, t.Bytes()); err != nil {
		return nil, err
	}
	return foreign.Settle(t), nil
}
