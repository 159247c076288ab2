package variable

import (
	"bytes"
	"crypto/sha256"
	"hash"
	"slices"

	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/tensor"
)

// A file may hold tied weights under each of their names. Fingerprints tell such copies from what no variable takes.

type fingerprint struct {
	typ     string
	hash    [sha256.Size]byte
	uniform bool // all its elements are the same
}

// A fingerprinter makes a fingerprint from a tensor's pieces.
type fingerprinter struct {
	typ    string
	hash   hash.Hash
	first  []byte // element
	varies bool
}

func newFingerprinter(e tensorfile.Entry) *fingerprinter {
	return &fingerprinter{typ: e.Type(), hash: sha256.New()}
}

func (f *fingerprinter) add(piece *tensor.Tensor) {
	data, size := piece.Bytes(), piece.DType().Size()
	if f.first == nil {
		f.first = bytes.Clone(data[:size])
	}
	f.varies = f.varies || !bytes.HasPrefix(data, f.first) || !bytes.HasPrefix(data, data[size:])
	f.hash.Write(data)
}

func (f *fingerprinter) fingerprint() fingerprint {
	return fingerprint{f.typ, [sha256.Size]byte(f.hash.Sum(nil)), !f.varies}
}

// mayAllBeCopies reports whether each extra has the type and shape of something that a variable takes.
func (in *intake) mayAllBeCopies() bool {
	types := map[string]bool{}
	for name := range in.takers {
		types[in.stored[name].Type()] = true
	}
	return !slices.ContainsFunc(in.extras, func(name string) bool { return !types[in.stored[name].Type()] })
}

// notCopies returns the extras that are not tied to what a variable takes. Tensors of zeros or ones are often equal by
// chance, so those count only in a layer that has a copy which is not uniform.
func (in *intake) notCopies() []string {
	originals, tiedLayers := map[fingerprint]bool{}, map[string]bool{}
	for name := range in.takers {
		originals[in.prints[name]] = true
	}
	for _, name := range in.extras {
		layer := ownerOf(name)
		if layer != "" && originals[in.prints[name]] && !in.prints[name].uniform {
			tiedLayers[layer] = true
		}
	}
	return slices.DeleteFunc(slices.Clone(in.extras), func(name string) bool {
		return originals[in.prints[name]] && (!in.prints[name].uniform || tiedLayers[ownerOf(name)])
	})
}
