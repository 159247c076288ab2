package tensorfile

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"io"
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// ReadSafetensors reads a file's tensors one after another, each into memory of its own: all, or those named.
func ReadSafetensors(r io.Reader, limit int64, names ...string) (map[string]*tensor.Tensor, error) {
	return decode(r, func(in *input) (map[string]*tensor.Tensor, error) { return readSafetensors(in, limit, names) })
}

func readSafetensors(in *input, limit int64, names []string) (map[string]*tensor.Tensor, error) {
	s, err := newSource(in, &budget{limit: limit})
	if err != nil {
		return nil, err
	}
	header, err := s.header()
	if err != nil {
		return nil, err
	}
	wanted, err := s.admitNamed(header, names)
	if err != nil {
		return nil, err
	}
	tensors, expected := map[string]*tensor.Tensor{}, s.offset+header.dataSize()
	for _, e := range header.Entries {
		if !wanted[e.Name] {
			if err := s.skip(e.size(), expected); err != nil {
				return nil, err
			}
			continue
		}
		data, err := s.next(e.size(), expected)
		if err == nil {
			tensors[e.Name], err = decoded(e.DType, e.Shape, data, binary.LittleEndian)
		}
		if err != nil {
			return nil, err
		}
	}
	return tensors, s.end()
}

// admitNamed returns the tensors that are to be read, if they can be.
func (s *source) admitNamed(h Header, names []string) (map[string]bool, error) {
	var stored []string
	for _, e := range h.Entries {
		stored = append(stored, e.Name)
	}
	wanted, err := selection(names, stored)
	if err != nil {
		return nil, err
	}
	var size int64
	for _, e := range h.Entries {
		if !wanted[e.Name] {
			continue
		}
		if e.Foreign != "" {
			return nil, invalid.Argument("tensor %q is %s, and only bools, integers and floats of 16 to 64 bits can be read; convert it, or leave it out with dataset.WithOnly", e.Name, e.Type())
		}
		size += int64(e.size())
	}
	return wanted, s.admit(size)
}

// WriteSafetensors writes the header, and then each tensor as value gives it, so that only one need be in memory.
// The same tensors always give the same bytes. A sealed file ends with a checksum, which [ReadChosen] verifies.
//
// A writer with a Grow method, as a bytes.Buffer has, is first told the file's size.
// For each entry, value writes all of its elements in turn, some at a time.
func WriteSafetensors(w io.Writer, h Header, sealed bool, value func(e Entry, write func(elements []byte) error) error) error {
	// Wider types come first, which aligns them all for readers that map the file.
	h.Entries = slices.SortedFunc(slices.Values(h.Entries), func(a, b Entry) int {
		return cmp.Or(cmp.Compare(b.DType.Size(), a.DType.Size()), cmp.Compare(a.Name, b.Name))
	})
	if slices.ContainsFunc(h.Entries, isSeal) { // a reader would take it for one
		return errName(seal.Name)
	}
	if sealed {
		h.Entries = append(h.Entries, seal)
	}
	header, err := h.encode()
	if err != nil {
		return err
	}
	if grower, ok := w.(interface{ Grow(int) }); ok {
		grower.Grow(len(header) + int(h.dataSize()))
	}
	hash := sha256.New()
	if sealed {
		w = io.MultiWriter(w, hash)
	}
	if _, err := w.Write(header); err != nil {
		return err
	}
	for _, e := range h.withoutSeal().Entries {
		err := value(e, func(data []byte) error {
			if !isNative(binary.LittleEndian) {
				data = bytes.Clone(data)
				swapUnlessNative(data, e.DType, binary.LittleEndian)
			}
			_, err := w.Write(data)
			return err
		})
		if err != nil {
			return err
		}
	}
	if sealed {
		_, err = w.Write(hash.Sum(nil))
	}
	return err
}
