package tensorfile

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"io"
	"maps"
	"math"
	"slices"
	"unicode/utf8"

	"github.com/nlpodyssey/safetensors"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// maxHeader is the limit that the format's reference implementation sets.
const maxHeader = 100_000_000

// headerCost is the most memory that decoding takes for each byte of a header.
const headerCost = 100

var safetensorsTypes = []safetensors.DType{
	tensor.Bool: safetensors.BOOL,
	tensor.Int8: safetensors.I8, tensor.Int16: safetensors.I16, tensor.Int32: safetensors.I32, tensor.Int64: safetensors.I64,
	tensor.Uint8: safetensors.U8, tensor.Uint16: safetensors.U16, tensor.Uint32: safetensors.U32, tensor.Uint64: safetensors.U64,
	tensor.Float16: safetensors.F16, tensor.BFloat16: safetensors.BF16, tensor.Float32: safetensors.F32, tensor.Float64: safetensors.F64,
}

// An Entry describes one tensor of a safetensors file.
type Entry struct {
	Name  string
	DType tensor.DType
	Shape tensor.Shape
}

func (e Entry) size() int { return e.Shape.Len() * e.DType.Size() }

// A Header is what a safetensors file says before its data. The entries are in the order of that data.
type Header struct {
	Metadata map[string]string
	Entries  []Entry
}

// ReadSafetensors reads a file's tensors one after another, each into memory of its own: all, or those named.
func ReadSafetensors(r io.Reader, limit int64, names ...string) (map[string]*tensor.Tensor, error) {
	s, err := newSource(r, &budget{limit: limit})
	if err != nil {
		return nil, err
	}
	header, size, err := readLayout(s)
	if err != nil {
		return nil, err
	}
	var stored []string
	kept := size
	for _, e := range header.Entries {
		if stored = append(stored, e.Name); !wanted(names, e.Name) {
			kept -= int64(e.size())
		}
	}
	if err := cmp.Or(checkAllThere(names, stored), s.admit(kept)); err != nil {
		return nil, err
	}
	tensors, expected := map[string]*tensor.Tensor{}, s.offset+size
	for _, e := range header.Entries {
		if !wanted(names, e.Name) {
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

func readLayout(s *source) (h Header, size int64, err error) {
	metadata, err := readHeader(s)
	if err != nil {
		return h, 0, err
	}
	h.Metadata = metadata.Metadata()
	h.Entries, size, err = layOut(metadata.Tensors())
	return h, size, err
}

func readHeader(s *source) (*safetensors.Metadata, error) {
	prefix, err := s.next(8, 8)
	if err != nil {
		return nil, err
	}
	length := binary.LittleEndian.Uint64(prefix)
	if bytes.HasPrefix(prefix, []byte("PK\x03\x04")) && length > maxHeader {
		return nil, invalid.Argument("this is a zip archive, as torch.save writes, and not a safetensors file; save it with safetensors.torch.save_file")
	}
	if length > maxHeader {
		return nil, invalid.Argument("this is not a safetensors file: it begins with %q, and not with the length of a header", prefix)
	}
	if most := max(s.budget.limit/headerCost, 64<<10); int64(length) > most {
		return nil, tensor.Errorf(tensor.ResourceExhausted, "the header takes %d bytes, and a limit of %d allows it %d; raise the limit", length, s.budget.limit, most)
	}
	header, err := s.next(int(length), 8+int64(length))
	if err != nil {
		return nil, err
	}
	var metadata safetensors.Metadata
	if err := json.Unmarshal(header, &metadata); err != nil {
		return nil, invalid.Argument("the safetensors header cannot be read (%w); the tensors must all be bools, integers, or floats of 16 to 64 bits", err)
	}
	return &metadata, nil
}

// layOut puts the tensors in the order of their data, which must have no gaps, and returns its size.
func layOut(infos map[string]*safetensors.TensorInfo) (entries []Entry, end int64, err error) {
	for _, name := range slices.SortedFunc(maps.Keys(infos), func(a, b string) int {
		return cmp.Or(slices.Compare(infos[a].DataOffsets[:], infos[b].DataOffsets[:]), cmp.Compare(a, b))
	}) {
		info := infos[name]
		e := Entry{Name: name, DType: tensor.DType(1 + slices.Index(safetensorsTypes[1:], info.DType))}
		for _, length := range info.Shape {
			e.Shape = append(e.Shape, int(min(length, math.MaxInt)))
		}
		size, err := e.Shape.Bytes(e.DType)
		if err != nil {
			return nil, 0, invalid.Argument("tensor %q: %w", name, err)
		}
		if int64(size) > math.MaxInt64/2-end || info.DataOffsets != [2]uint64{uint64(end), uint64(end) + uint64(size)} {
			return nil, 0, tensor.Errorf(tensor.DataLoss, "tensor %q, %v%v, is said to lie at bytes %v, but needs %d bytes from %d on; get a sound copy",
				name, e.DType, e.Shape, info.DataOffsets, size, end)
		}
		entries, end = append(entries, e), end+int64(size)
	}
	return entries, end, nil
}

// WriteSafetensors writes the header, and then each tensor as value gives it, so that only one need be in memory.
// The same tensors always give the same bytes. A sealed file ends with a checksum, which [ReadChosen] verifies.
func WriteSafetensors(w io.Writer, h Header, sealed bool, value func(Entry) (*tensor.Tensor, error)) error {
	// Wider types come first, which aligns them all for readers that map the file.
	h.Entries = slices.SortedFunc(slices.Values(h.Entries), func(a, b Entry) int {
		return cmp.Or(cmp.Compare(b.DType.Size(), a.DType.Size()), cmp.Compare(a.Name, b.Name))
	})
	hash := sha256.New()
	if sealed {
		w, h.Entries = io.MultiWriter(w, hash), append(h.Entries, seal)
	}
	header, err := h.encode()
	if err != nil {
		return err
	}
	if _, err := w.Write(header); err != nil {
		return err
	}
	for i, e := range h.Entries {
		data := hash.Sum(nil)
		if !sealed || i < len(h.Entries)-1 {
			t, err := value(e)
			if err != nil {
				return err
			}
			if data = t.Bytes(); !isNative(binary.LittleEndian) {
				data = bytes.Clone(data)
				swapUnlessNative(data, e.DType, binary.LittleEndian)
			}
		}
		if _, err := w.Write(data); err != nil {
			return err
		}
	}
	return nil
}

const metadataKey = "__metadata__"

func (h Header) encode() ([]byte, error) {
	fields, end := map[string]any{}, 0
	for key, value := range h.Metadata {
		if fields[metadataKey] = h.Metadata; !utf8.ValidString(key) || !utf8.ValidString(value) {
			return nil, invalid.Argument("the metadata %q: %q is not UTF-8; encode it, as with base64", key, value)
		}
	}
	for _, e := range h.Entries {
		if e.Name == metadataKey || !utf8.ValidString(e.Name) || fields[e.Name] != nil {
			return nil, invalid.Argument("the file cannot hold the name %q; choose another", e.Name)
		}
		fields[e.Name] = map[string]any{
			"dtype": safetensorsTypes[e.DType].String(), "shape": append([]int{}, e.Shape...), "data_offsets": [2]int{end, end + e.size()},
		}
		end += e.size()
	}
	text, err := json.Marshal(fields)
	text = append(text, "       "[:-len(text)&7]...)
	if len(text) > maxHeader {
		return nil, invalid.Argument("the names and metadata take %d bytes, and the format allows %d; store large values as variables", len(text), maxHeader)
	}
	return append(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text...), err
}
