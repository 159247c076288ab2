package gpu

import (
	"context"
	"runtime"
	"slices"
	"weak"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/gpu/backend"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

// Copies pass through pinned memory, in pieces. A lane waits before it has more of that in flight.
const (
	pieceBytes     = 8 << 20
	maxStagedBytes = 4 * pieceBytes
)

// Upload implements [customdevice.Device]. It is done with t when it returns.
func (d *Device) Upload(ctx context.Context, site customdevice.Site, t *tensor.Tensor) (customdevice.Buffer, error) {
	l, err := d.begin(ctx, &site, customdevice.MethodUpload.String())
	if err != nil {
		return nil, err
	}
	defer d.calls.Done()
	uploaded, err := l.upload(t.Bytes())
	if err != nil {
		return nil, err
	}
	defer d.memory.release(uploaded)
	return d.refer(uploaded, customdevice.TypeOf(t)), nil
}

// upload returns memory that will hold the data, for the caller to release.
func (l *lane) upload(data []byte) (backend.Memory, error) {
	dst, err := l.device.memory.take(len(data))
	for offset := 0; err == nil && offset < len(data); offset += pieceBytes {
		err = l.write(dst, offset, data[offset:min(offset+pieceBytes, len(data))])
	}
	if err != nil {
		l.device.memory.release(dst)
		return 0, err
	}
	return dst, nil
}

func (l *lane) write(dst backend.Memory, offset int, piece []byte) error {
	if err := l.makeRoom(); err != nil {
		return err
	}
	pinned, err := l.stage(len(piece))
	if err != nil {
		return err
	}
	copy(pinned, piece)
	return l.device.compute.Write(dst, offset, pinned)
}

// makeRoom waits if the lane has all the pinned memory that it may.
func (l *lane) makeRoom() error {
	if l.stagedBytes < maxStagedBytes {
		return nil
	}
	return l.settle()
}

// stage returns pinned memory, which is the lane's until it has waited.
func (l *lane) stage(size int) ([]byte, error) {
	pinned, err := l.device.staging.take(size)
	if err != nil {
		return nil, err
	}
	l.queued, l.staged, l.stagedBytes = true, append(l.staged, pinned), l.stagedBytes+cap(pinned)
	return pinned, nil
}

// constant returns memory that holds data which never changes, for the caller to release. It is uploaded once for each key.
func (l *lane) constant(key any, data []byte) (backend.Memory, error) {
	if known := l.device.memory.find(key); known != 0 {
		return known, nil
	}
	uploaded, err := l.upload(data)
	if err != nil || uploaded == 0 {
		return 0, err
	}
	l.device.memory.keep(key, uploaded)
	return uploaded, nil
}

// literal is constant for a tensor of a graph. The device keeps it for as long as some graph does.
func (l *lane) literal(t *tensor.Tensor) (backend.Memory, error) {
	key, pool := weak.Make(t), &l.device.memory
	if known := pool.find(key); known != 0 {
		return known, nil
	}
	if pool.watch(key) {
		runtime.AddCleanup(t, func(key any) { pool.forget(key) }, any(key))
	}
	return l.constant(key, t.Bytes())
}

// Download implements [customdevice.Device]. It fails if an earlier op of the lane has.
func (d *Device) Download(ctx context.Context, site customdevice.Site, b customdevice.Buffer) (*tensor.Tensor, error) {
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.calls.Done()
	arrays, err := d.open(b)
	if err != nil {
		return nil, err
	}
	l, src, offset := d.laneOf(&site, ""), arrays[0], 0
	if !l.queued {
		l.site, l.op = site, customdevice.MethodDownload.String()
	}
	data, err := memory.TryNew(src.Size())
	if err != nil {
		return nil, tensor.Errorf(tensor.ResourceExhausted, "the copy on the host: %w", err)
	}
	for piece := range slices.Chunk(data, pieceBytes) {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		if err := l.read(piece, src.Memory, offset); err != nil {
			return nil, err
		}
		offset += len(piece)
	}
	if err := l.settle(); err != nil {
		return nil, err
	}
	return tensor.WrapBytes(src.DType, src.Shape, data)
}

func (l *lane) read(piece []byte, src backend.Memory, offset int) error {
	pinned, err := l.device.staging.take(len(piece))
	if err != nil {
		return err
	}
	defer l.device.staging.give(pinned)
	if err := l.device.compute.Read(pinned, src, offset); err != nil {
		return err
	}
	l.queued = true
	if err := l.settle(); err != nil {
		return err
	}
	copy(piece, pinned)
	return nil
}
