package tabular

import (
	"context"
	"encoding/binary"
	"strings"

	"github.com/cespare/xxhash/v2"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/dataset/internal/table"
	"github.com/lockstep/lockstep/tensor"
)

// Stream returns the rows of the files in batches, and holds no more of them than its options need. Its cursors hold a place in
// a file, and are refused if the size of any file has changed, or its first or last 64 KiB.
func (e *Encoder) Stream(files *Files, batchSize int, options ...dataset.Option) (*dataset.Stream, error) {
	if _, err := e.newReader(context.Background(), files, false); err != nil {
		return nil, err
	}
	var stamps []byte
	for _, file := range files.list() {
		stamps = stamp(stamps, file.Source())
	}
	var padding []dataset.Option
	for i, f := range e.fields {
		if f.parts[0].ragged() {
			padding = append(padding, dataset.WithPadding(i, 0))
		}
	}
	return dataset.NewStream(func(ctx context.Context, _ int) (dataset.Reader, error) {
		r, err := e.newReader(ctx, files, false)
		if err != nil {
			return nil, err
		}
		return &rowReader{reader: r, stamp: xxhash.Sum64(stamps), example: make([]any, len(e.fields))}, nil
	}, batchSize, append(padding, options...)...)
}

// stamp appends what tells a file from others. Its folders count if they give columns.
func stamp(data []byte, source table.Source) []byte {
	for _, folder := range source.Folders {
		if strings.Contains(folder, "=") {
			data = append(data, folder...)
		}
	}
	return binary.LittleEndian.AppendUint64(data, source.Stamp)
}

// A rowReader is a dataset.Reader and a dataset.Bookmarker.
type rowReader struct {
	*reader
	stamp   uint64
	example []any // tensors, which serve again while their shapes stay the same
}

func (r *rowReader) Read(context.Context) ([]any, error) {
	cells, err := r.scanner.next()
	if err != nil {
		return nil, err
	}
	r.reset()
	if err := r.add(cells); err != nil {
		return nil, err
	}
	for i, columns := range r.fields {
		t, _ := r.example[i].(*tensor.Tensor)
		first := columns[0]
		if t == nil || first.ragged() && t.Len() != len(first.words) {
			shape := r.shape(i)
			if first.ragged() {
				shape[0] = len(first.words) // which may be 0, so that a mask shows an empty list
			}
			t, err = tensor.Zeros(first.dtype, shape...)
			if err != nil {
				return nil, err
			}
			r.example[i] = t
		}
		r.encode(i, t.Bytes())
	}
	return r.example, nil
}

// A bookmark is saved in checkpoints, in little-endian order.
type bookmark struct {
	Stamp, File uint64
	Position    table.Position
}

func (r *rowReader) Bookmark() ([]byte, error) {
	return binary.Append(nil, binary.LittleEndian, bookmark{r.stamp, uint64(r.scanner.current), r.scanner.position()})
}

func (r *rowReader) Resume(data []byte) error {
	var b bookmark
	n, err := binary.Decode(data, binary.LittleEndian, &b)
	if err != nil || n != len(data) || b.Stamp != r.stamp || b.File > uint64(len(r.scanner.files)) || b.Position.Offset < 0 {
		return tensor.Errorf(tensor.FailedPrecondition, "the cursor is of other files than %s and the rest, or one has changed; resume with the data that it was made on",
			table.Name(r.scanner.files[0]))
	}
	r.scanner.current, r.scanner.from = int(b.File), b.Position
	return nil
}

func (r *rowReader) Close() error {
	r.scanner.close()
	return nil
}
