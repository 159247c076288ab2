package worker

import (
	"cmp"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/internal/foreign"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// An upload is a tensor whose chunks are still coming.
type upload struct {
	site   customdevice.Site
	into   *value // of which it holds a reference
	tensor *tensor.Tensor
	rest   []byte // the part of the tensor that has yet to be filled
}

func (l *lane) beginUpload(site customdevice.Site, declared *protocol.Value) error {
	values, types, refusal, err := l.declare(declared)
	if err != nil || refusal != nil {
		l.refuse("Upload", &site, cmp.Or(err, refusal))
		return err
	}
	t, err := tensor.Zeros(types[0].DType, types[0].Shape()...)
	if err != nil {
		l.refuse("Upload", &site, err)
		return nil
	}
	l.session.mu.Lock()
	values[0].refs++
	l.session.mu.Unlock()
	l.upload = &upload{site: site, into: values[0], tensor: t, rest: t.Bytes()}
	return l.takeChunk(nil) // an empty tensor has no chunks
}

func (l *lane) takeChunk(data []byte) error {
	u := l.upload
	if u == nil && l.failure() != nil {
		return nil
	}
	if u == nil || len(data) > len(u.rest) {
		return invalid.Argument("a chunk goes past its upload")
	}
	copied := copy(u.rest, data)
	u.rest = u.rest[copied:]
	if len(u.rest) > 0 {
		return nil
	}
	b, err := l.device.Upload(l.ctx, u.site, foreign.Settle(u.tensor))
	if err != nil {
		l.refuse("Upload", &u.site, err)
	}
	u.into.buffer = b
	l.upload = nil
	l.pinned.uploads = append(l.pinned.uploads, u.into) // with the upload's reference
	return nil
}

// dropUpload gives up an upload that lacks chunks.
func (l *lane) dropUpload() {
	if l.upload != nil {
		l.session.release(l.upload.into)
		l.upload = nil
	}
}

// download answers once the lane's earlier calls are done. A failure of those comes first, since it may be why the value
// is missing.
func (l *lane) download(site customdevice.Site, ticket, id uint64) {
	v, missing := l.acquire(id) // now, since the client's next request may free it
	l.answer(ticket, func() error {
		if missing == nil {
			defer l.session.release(v)
		}
		if err := l.flush(); err != nil {
			return err
		}
		if missing != nil {
			return missing
		}
		return l.sendValue(site, ticket, v)
	})
}

func (l *lane) sendValue(site customdevice.Site, ticket uint64, v *value) error {
	s := l.session
	t, err := l.device.Download(l.ctx, site, v.buffer)
	if err != nil {
		return err
	}
	for chunk := range slices.Chunk(t.Bytes(), wire.ChunkBytes) {
		if !s.outbox.WaitForRoom(l.ctx.Done(), nil) {
			return l.ctx.Err()
		}
		s.outbox.Put(&protocol.Reply{Ticket: ticket, Chunk: chunk})
	}
	return nil
}
