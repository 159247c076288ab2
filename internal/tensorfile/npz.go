package tensorfile

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// An Unzip lists the members of a zip archive. The caller brings it, since archive/zip would link a compressor into every
// program that has variables.
type Unzip func(archive *io.SectionReader) ([]Member, error)

// A Member is a file in an archive.
type Member struct {
	Name   string
	Method uint16 // of its compression
	// Open fails with errors.ErrUnsupported for a method that cannot be read. Its reader gives DataLoss for damage.
	Open func() (io.ReadCloser, error)
}

// ReadNPZ reads a zip archive, and returns the arrays in it by name: all, or those named. As in NumPy, a member is an
// array by its content, whatever its name, and the last of one name counts. If skip is not nil, it is told of each array of a
// type that no tensor has, and that is no error unless the array is named.
func ReadNPZ(r io.Reader, unzip Unzip, limit int64, skip func(name string, why error), names ...string) (map[string]*tensor.Tensor, error) {
	return decode(r, func(in *input) (map[string]*tensor.Tensor, error) {
		archive, err := openArchive(in, unzip, limit)
		if err != nil {
			return nil, err
		}
		return readMembers(archive, &budget{limit: limit}, skip, names)
	})
}

func readMembers(archive []Member, b *budget, skip func(string, error), names []string) (map[string]*tensor.Tensor, error) {
	nameOf := func(file Member) string { return strings.TrimSuffix(file.Name, ".npy") }
	var stored []string
	for _, file := range archive {
		stored = append(stored, nameOf(file))
	}
	wanted, err := selection(names, stored)
	if err != nil {
		return nil, err
	}
	arrays := map[string]*tensor.Tensor{}
	found := map[string]bool{} // read or skipped
	for _, file := range slices.Backward(archive) {
		name := nameOf(file)
		if !wanted[name] || found[name] || strings.HasSuffix(file.Name, "/") || strings.HasPrefix(name, "__MACOSX/") {
			continue
		}
		array, err := readMember(file, b)
		mayBeLeftOut := errors.Is(err, errNPYType) && len(names) == 0
		switch {
		case mayBeLeftOut && skip != nil:
			skip(name, err)
			found[name] = true
		case mayBeLeftOut:
			return nil, fmt.Errorf("array %q: %w, or leave it out with dataset.WithOnly or dataset.WithSkipping", name, err)
		case err != nil:
			return nil, fmt.Errorf("array %q: %w", name, err)
		case array != nil:
			arrays[name] = array
			found[name] = true
		}
	}
	for _, name := range names {
		if arrays[name] == nil {
			return nil, invalid.Argument("the archive's %q is not an array; read it with package archive/zip", name)
		}
	}
	if len(found) == 0 && len(stored) > 0 {
		return nil, invalid.Argument("the archive holds no array, but files such as %q; write it with numpy.savez", archive[0].Name)
	}
	return arrays, nil
}

// readMember returns nil for one that is no array.
func readMember(file Member, b *budget) (*tensor.Tensor, error) {
	namedAsArray := strings.HasSuffix(file.Name, ".npy")
	content, err := file.Open()
	switch {
	case errors.Is(err, errors.ErrUnsupported) && !namedAsArray:
		return nil, nil
	case errors.Is(err, errors.ErrUnsupported):
		return nil, invalid.Argument("it is compressed by method %d, which cannot be read; write it with numpy.savez_compressed", file.Method)
	case err != nil:
		return nil, tensor.Errorf(tensor.DataLoss, "its entry is damaged (%w); get a sound copy", err)
	}
	defer content.Close() //nolint:errcheck // it was only read
	s := &source{Reader: bufio.NewReader(content), budget: b}
	if namedAsArray {
		if err := s.unzip(); err != nil {
			return nil, err
		}
	}
	var array *tensor.Tensor
	switch start, err := s.Peek(len(npyMagic)); {
	case string(start) == npyMagic:
		array, err = s.array()
		if err != nil {
			return nil, err
		}
	case err != nil && !errors.Is(err, io.EOF):
		return nil, damaged(err)
	case !namedAsArray:
		return nil, nil
	}
	return array, s.drain() // which tells a damaged array from something else under its name
}

// openArchive reads a file in place, and anything else into memory first, since an archive's index is at its end.
func openArchive(in *input, unzip Unzip, limit int64) ([]Member, error) {
	content := in.rest()
	s, err := newSource(in, nil)
	if err != nil {
		return nil, err
	}
	start, _ := s.Peek(len(npyMagic))
	if len(start) >= 2 && !bytes.HasPrefix(start, []byte("PK")) {
		return nil, invalid.Argument("this is not a .npz file: it begins with %q, and not as a zip archive does; read a single array with dataset.ReadNPY", start)
	}
	if content == nil || s.zipped {
		data, err := io.ReadAll(io.LimitReader(s, min(limit, math.MaxInt64-1)+1))
		if err = cmp.Or(damaged(err), (&budget{limit: limit}).spend(int64(len(data)))); err != nil {
			return nil, err
		}
		content = io.NewSectionReader(bytes.NewReader(data), 0, int64(len(data)))
	}
	archive, err := unzip(content)
	if err != nil {
		return nil, tensor.Errorf(tensor.DataLoss, "the archive is truncated or damaged: expected its index at the end of the %d bytes found (%w); get a whole copy",
			content.Size(), err)
	}
	return archive, nil
}
