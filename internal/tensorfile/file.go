package tensorfile

import (
	"io"
	"math"
	"os"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// A File is an open safetensors file, whose tensors can be read in any order, one at a time.
type File struct {
	Header
	file   *os.File
	source *source
	starts map[string]int64 // where each tensor lies
	size   int64
}

// OpenFile reads a file's header, and checks its size. If it is sealed, as [ReadChosen] defines that, it is verified whole.
func OpenFile(path, mark string) (*File, error) {
	file, err := os.Open(path)
	if os.IsNotExist(err) {
		err = os.ErrNotExist // the caller names the path
	}
	if err != nil {
		return nil, Unreadable(err)
	}
	f := &File{file: file, starts: map[string]int64{}}
	if err := f.survey(mark); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

func (f *File) survey(mark string) error {
	info, err := f.file.Stat()
	if err != nil {
		return Unreadable(err)
	}
	if !info.Mode().IsRegular() {
		return invalid.Argument("it is not a regular file, so its tensors cannot be read out of order; copy it to one")
	}
	h, err := decode(f.from(0), func(in *input) (h Header, err error) {
		f.source, err = newSource(in, unlimited())
		if err != nil {
			return h, err
		}
		return f.source.header()
	})
	if err != nil || h.isSealed(mark) { // a header that cannot be read may be a sealed file's, damaged
		if err := ReadChosen(f.from(0), false, mark, chooseNone{}); err != nil {
			return err
		}
	}
	if err != nil {
		return err
	}
	if f.source.zipped {
		return invalid.Argument("the file is compressed, so its tensors cannot be read out of order; unzip it")
	}
	f.Header, f.size = h.withoutSeal(), f.source.offset
	for _, e := range h.Entries {
		f.starts[e.Name] = f.size
		f.size += int64(e.size())
	}
	if info.Size() != f.size {
		return tensor.Errorf(tensor.DataLoss, "the file has %d bytes, and its header describes %d; get a whole copy", info.Size(), f.size)
	}
	return nil
}

func (f *File) from(offset int64) io.Reader {
	return io.NewSectionReader(f.file, offset, math.MaxInt64-offset)
}

// Pieces reads the elements from start up to stop of one of the header's entries, whose DType is not 0. Their positions count
// from start.
func (f *File) Pieces(e Entry, start, stop int) Pieces {
	offset := f.starts[e.Name] + int64(start*(e.size()/max(e.Shape.Len(), 1)))
	e.Shape = tensor.Shape{stop - start}
	return func(take func(int, *tensor.Tensor)) error {
		_, err := decode(f.from(offset), func(in *input) (struct{}, error) {
			f.source.Reset(in)
			f.source.offset = offset
			return struct{}{}, f.source.pieces(e, f.size)(take)
		})
		return err
	}
}

// Close has no error to report, since the file was only read.
func (f *File) Close() { _ = f.file.Close() }

type chooseNone struct{}

func (chooseNone) Choose(Header) (map[string]bool, error) { return nil, nil }

func (chooseNone) Take(Entry, Pieces) error { return nil }
