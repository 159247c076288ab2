package tensorfile

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"hash"
	"io"
	"slices"

	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

// seal is the last tensor of a sealed file: the SHA-256 of all the bytes before it. So it can be verified even if
// the header makes no sense.
var seal = Entry{"lockstep.sha256", tensor.Uint8, tensor.Shape{sha256.Size}}

// A sealChecker hashes all that is written to it but the last bytes, which it keeps.
type sealChecker struct {
	hash  hash.Hash
	tail  []byte
	marks [][]byte // until one has been seen
}

func (c *sealChecker) Write(p []byte) (int, error) {
	if slices.ContainsFunc(c.marks, func(mark []byte) bool { return bytes.Contains(p, mark) }) {
		c.marks = nil
	}
	body := p[:max(len(p)-sha256.Size, 0)]
	if len(body) > 0 {
		c.hash.Write(c.tail)
		c.hash.Write(body)
		c.tail = c.tail[:0]
	}
	c.tail = append(c.tail, p[len(body):]...)
	if extra := len(c.tail) - sha256.Size; extra > 0 {
		c.hash.Write(c.tail[:extra])
		c.tail = slices.Delete(c.tail, 0, extra)
	}
	return len(p), nil
}

// ReadChosen reads the tensors of a safetensors file that choose names, and skips the rest. It trusts choose with
// their sizes, and needs no other memory than the header's.
//
// A file is sealed if it has to be, if it has the seal, or if its metadata has the key mark. Damage to a sealed file is
// DataLoss, whatever else it makes go wrong, and whatever choose made of it.
func ReadChosen(r io.Reader, sealed bool, mark string, choose func(Header) (map[string]bool, error)) (map[string]*tensor.Tensor, error) {
	s, err := newSource(r, &budget{limit: DefaultLimit()})
	if err != nil {
		return nil, err
	}
	checker := &sealChecker{hash: sha256.New(), marks: [][]byte{[]byte(seal.Name), []byte(mark)}}
	s.Reader = bufio.NewReader(io.TeeReader(s.Reader, checker))
	var tensors map[string]*tensor.Tensor
	h, size, err := readLayout(s)
	if err != nil && !sealed { // the header may be a sealed file's, damaged
		_, _ = io.CopyN(io.Discard, s, 1<<20) // the first error stands
		sealed = checker.marks == nil
	}
	if checker.marks = nil; err == nil {
		all := h.Entries
		h.Entries = slices.DeleteFunc(slices.Clone(all), func(e Entry) bool { return e.Name == seal.Name })
		_, marked := h.Metadata[mark]
		sealed = sealed || marked || len(h.Entries) < len(all)
		var chosen map[string]bool
		if chosen, err = choose(h); err == nil {
			tensors, err = s.chosen(all, chosen, s.offset+size)
		}
	}
	if code := tensor.CodeOf(err); !sealed || code == tensor.DataLoss || code == tensor.Unknown {
		return tensors, err
	}
	if _, err := io.Copy(io.Discard, s); err != nil {
		return nil, damaged(err)
	}
	if !bytes.Equal(checker.tail, checker.hash.Sum(nil)) {
		return nil, tensor.Errorf(tensor.DataLoss, "the file does not match its checksum; get a sound copy")
	}
	return tensors, err
}

func (s *source) chosen(entries []Entry, chosen map[string]bool, expected int64) (map[string]*tensor.Tensor, error) {
	tensors := map[string]*tensor.Tensor{}
	for _, e := range entries {
		if !chosen[e.Name] {
			if err := s.skip(e.size(), expected); err != nil {
				return nil, err
			}
			continue
		}
		data := memory.New(e.size())
		err := s.fill(data, expected)
		if err == nil {
			tensors[e.Name], err = decoded(e.DType, e.Shape, data, binary.LittleEndian)
		}
		if err != nil {
			return nil, err
		}
	}
	return tensors, s.end()
}
