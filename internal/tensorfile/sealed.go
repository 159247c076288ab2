package tensorfile

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"hash"
	"io"
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

// seal is the last tensor of a sealed file: the SHA-256 of all the bytes before it. So it can be verified even if
// the header makes no sense.
var seal = Entry{Name: "lockstep.sha256", DType: tensor.Uint8, Shape: tensor.Shape{sha256.Size}}

func isSeal(e Entry) bool { return e.Name == seal.Name }

func (h Header) isSealed(mark string) bool {
	_, marked := h.Metadata[mark]
	return marked || slices.ContainsFunc(h.Entries, isSeal)
}

func (h Header) withoutSeal() Header {
	return Header{h.Metadata, slices.DeleteFunc(slices.Clone(h.Entries), isSeal)}
}

// A sealChecker hashes all that is written to it but the last bytes, which it keeps.
type sealChecker struct {
	hash  hash.Hash
	tail  []byte
	marks [][]byte // until one has been seen
	idle  bool     // once the file is known to have no seal
}

func (c *sealChecker) Write(p []byte) (int, error) {
	if c.idle {
		return len(p), nil
	}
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

// A Chooser is given some tensors of a safetensors file.
type Chooser interface {
	// Choose names those that it wants, none of which has a DType of 0. It is trusted with their sizes.
	Choose(Header) (map[string]bool, error)
	// Take gets each in turn, before the file is known to be sound. It must read the pieces, once.
	Take(Entry, Pieces) error
}

// ReadChosen reads the tensors that c chooses, and skips the rest. It takes any header that [WriteSafetensors] can
// write, and needs no other memory.
//
// A file is sealed if it has to be, if it has the seal, or if its metadata has the key mark. Damage to a sealed file is
// DataLoss, whatever else it makes go wrong, and whatever c made of it.
func ReadChosen(r io.Reader, sealed bool, mark string, c Chooser) error {
	_, err := decode(r, func(in *input) (struct{}, error) { return struct{}{}, readChosen(in, sealed, mark, c) })
	return err
}

func readChosen(in *input, sealed bool, mark string, c Chooser) error {
	s, err := newSource(in, unlimited())
	if err != nil {
		return err
	}
	checker := &sealChecker{hash: sha256.New(), marks: [][]byte{[]byte(seal.Name), []byte(mark)}}
	s.Reader = bufio.NewReader(io.TeeReader(s.Reader, checker))
	h, err := s.header()
	if err != nil && !sealed { // the header may be a sealed file's, damaged
		_, _ = io.CopyN(io.Discard, s, 1<<20) // the first error stands
		sealed = checker.marks == nil
	}
	checker.marks = nil
	if err == nil {
		sealed = sealed || h.isSealed(mark)
		checker.idle = !sealed
		err = s.giveChosen(h, c)
	}
	if !sealed || tensor.CodeOf(err) == tensor.DataLoss {
		return err
	}
	if _, err := io.Copy(io.Discard, s); err != nil {
		return damaged(err)
	}
	if !bytes.Equal(checker.tail, checker.hash.Sum(nil)) {
		return tensor.Errorf(tensor.DataLoss, "the file does not match its checksum; get a sound copy")
	}
	return err
}

func (s *source) giveChosen(h Header, c Chooser) error {
	chosen, err := c.Choose(h.withoutSeal())
	if err != nil {
		return err
	}
	expected := s.offset + h.dataSize()
	for _, e := range h.Entries {
		if !chosen[e.Name] {
			if err := s.skip(e.size(), expected); err != nil {
				return err
			}
			continue
		}
		if err := c.Take(e, s.pieces(e, expected)); err != nil {
			return err
		}
	}
	return s.end()
}
