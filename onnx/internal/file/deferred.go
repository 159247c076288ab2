package file

import (
	"io"
	"os"
	"slices"

	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/onnx/internal/pb"
	"github.com/lockstep/lockstep/tensor"
)

// A Source is a model whose large weights are still in its files, so that they can be read one at a time, or in part.
type Source struct {
	*pb.Model
	// Deferred has the elements of some initializers of the main graph, in place of their messages. All are floats.
	Deferred map[*pb.Tensor]*Deferred
	file     *os.File // its own, or nil
}

// A Deferred is the elements of a tensor, which can be read until its source is closed.
type Deferred struct {
	DType tensor.DType
	Shape tensor.Shape
	read  reader
}

// A reader fills data with a tensor's bytes from an offset on.
type reader func(data []byte, offset int64) error

func readerOf(file *os.File, start int64) reader {
	return func(data []byte, offset int64) error {
		if _, err := io.ReadFull(io.NewSectionReader(file, start+offset, int64(len(data))), data); err != nil {
			return tensorfile.Unreadable(err)
		}
		return nil
	}
}

// leastDeferred is the fewest bytes that are worth a read of their own.
const leastDeferred = 256 << 10

// Rows reads those from start up to stop.
func (d *Deferred) Rows(start, stop int) (*tensor.Tensor, error) {
	t, err := tensor.Zeros(d.DType, slices.Concat([]int{stop - start}, d.Shape[1:])...)
	if err != nil {
		return nil, err
	}
	return t, d.read(t.Bytes(), int64(start*d.Shape[1:].Len()*d.DType.Size()))
}

// Close has no error to report, since the file was only read.
func (s *Source) Close() { _ = s.file.Close() }

// canWait reports whether so many bytes make a large tensor of floats, about which Decode would have no complaint.
func canWait(t *pb.Tensor, size int64) bool {
	dtype, _ := DType(t.GetDataType())
	due, err := shapeOf(t).Bytes(dtype)
	return err == nil && int64(due) == size && size >= leastDeferred && dtype.IsFloat() && len(t.Dims) <= MaxRank && t.Segment == nil
}

// attach gives a tensor its bytes, now or later.
func (s *Source) attach(t *pb.Tensor, read reader, size int64, later bool) error {
	if later {
		dtype, _ := DType(t.GetDataType())
		s.Deferred[t] = &Deferred{dtype, shapeOf(t), read}
		Strip(t)
		return nil
	}
	t.RawData = make([]byte, size)
	return read(t.RawData, 0)
}
