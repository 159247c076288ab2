package tensorfile

import (
	"errors"
	"io"
	"io/fs"
	"math"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// An input is the caller's reader. It remembers that reader's failure, which the layers above it would drop or take for
// the end of a damaged file: a download that is cut gives the very error that a truncated gzip stream does.
type input struct {
	r       io.Reader
	allowed int64 // how many more bytes may be taken from r
	failure error
}

// decode has read make a value of r. If r fails, that is the error, whatever read made of it.
func decode[T any](r io.Reader, read func(*input) (T, error)) (value T, err error) {
	if r == nil {
		return value, invalid.Argument("the reader is nil")
	}
	in := &input{r: r, allowed: math.MaxInt64}
	value, err = read(in)
	if in.failure != nil {
		var none T
		return none, Unreadable(in.failure)
	}
	return value, err
}

// Unreadable gives a code to the failure of a reader or a store, which says nothing about the file's content.
func Unreadable(err error) error {
	switch {
	case tensor.CodeOf(err) != tensor.Unknown:
		return err
	case errors.Is(err, fs.ErrNotExist):
		return tensor.Errorf(tensor.NotFound, "%w; check the path", err)
	case errors.Is(err, fs.ErrPermission):
		return tensor.Errorf(tensor.PermissionDenied, "%w; get the right to read it", err)
	}
	return tensor.Errorf(tensor.Unavailable, "reading failed (%w); try again", err)
}

func (in *input) Read(p []byte) (int, error) {
	if in.failure != nil {
		return 0, in.failure
	}
	n, err := in.r.Read(p[:min(int64(len(p)), in.allowed)])
	in.allowed -= int64(n)
	return n, in.note(err)
}

// ReadAt needs a reader for which rest is not nil.
func (in *input) ReadAt(p []byte, offset int64) (int, error) {
	n, err := in.r.(io.ReaderAt).ReadAt(p, offset)
	return n, in.note(err)
}

func (in *input) note(err error) error {
	if in.failure == nil && err != io.EOF { //nolint:errorlint // one that wraps io.EOF is a connection's end, and not the file's
		in.failure = err
	}
	return err
}

// rest returns what is left, if the reader allows random access.
func (in *input) rest() *io.SectionReader {
	file, ok := in.r.(interface {
		io.ReaderAt
		io.Seeker
	})
	if !ok {
		return nil
	}
	start, err := file.Seek(0, io.SeekCurrent)
	if err != nil {
		return nil
	}
	end, err := file.Seek(0, io.SeekEnd)
	_, backErr := file.Seek(start, io.SeekStart)
	if in.note(backErr) != nil || err != nil {
		return nil
	}
	return io.NewSectionReader(in, start, end-start)
}
