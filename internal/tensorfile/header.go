package tensorfile

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"unicode/utf8"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// MaxHeader is the limit that the format's reference implementation sets.
const MaxHeader = 100_000_000

const metadataKey = "__metadata__"

var safetensorsTypes = []string{
	tensor.Bool: "BOOL",
	tensor.Int8: "I8", tensor.Int16: "I16", tensor.Int32: "I32", tensor.Int64: "I64",
	tensor.Uint8: "U8", tensor.Uint16: "U16", tensor.Uint32: "U32", tensor.Uint64: "U64",
	tensor.Float16: "F16", tensor.BFloat16: "BF16", tensor.Float32: "F32", tensor.Float64: "F64",
}

// TypeName returns the format's name for a type.
func TypeName(dtype tensor.DType) string { return safetensorsTypes[dtype] }

// TypeNamed undoes [TypeName]. It returns 0 for any other name.
func TypeNamed(name string) tensor.DType {
	return tensor.DType(max(slices.Index(safetensorsTypes, name), 0))
}

// An Entry describes one tensor of a safetensors file.
type Entry struct {
	Name  string
	DType tensor.DType // float32 for an 8-bit float, which can be widened to that, and 0 for any other foreign type
	Shape tensor.Shape

	// Foreign is the file's name for a type that no tensor can hold.
	Foreign     string
	foreignSize int
}

// size is the bytes that it takes in the file.
func (e Entry) size() int {
	if e.Foreign != "" {
		return e.foreignSize
	}
	return e.Shape.Len() * e.DType.Size()
}

// Type returns the type and the shape, as in float32[2,3].
func (e Entry) Type() string {
	if e.Foreign != "" {
		return fmt.Sprintf("%.40s%v", e.Foreign, e.Shape)
	}
	return fmt.Sprintf("%v%v", e.DType, e.Shape)
}

// A Header is what a safetensors file says before its data. The entries are in the order of that data.
type Header struct {
	Metadata map[string]string
	Entries  []Entry
}

// dataSize is the bytes that follow the header.
func (h Header) dataSize() (size int64) {
	for _, e := range h.Entries {
		size += int64(e.size())
	}
	return size
}

// ReadHeader reads the start of a safetensors file.
func ReadHeader(r io.Reader) (Header, error) {
	return decode(r, func(in *input) (Header, error) {
		s, err := newSource(in, unlimited())
		if err != nil {
			return Header{}, err
		}
		return s.header()
	})
}

// headerCost is the most memory that decoding takes for each byte of a header.
const headerCost = 100

func (s *source) header() (Header, error) {
	prefix, err := s.next(8, 8)
	if err != nil {
		return Header{}, err
	}
	length, most := binary.LittleEndian.Uint64(prefix), max(s.budget.limit/headerCost, 64<<10)
	switch {
	case length > MaxHeader && bytes.HasPrefix(prefix, []byte("PK\x03\x04")):
		return Header{}, invalid.Argument("this is a zip archive, as torch.save writes, and not a safetensors file; save it with safetensors.torch.save_file")
	case length > MaxHeader:
		return Header{}, invalid.Argument("this is not a safetensors file: it begins with %q, and not with the length of a header", prefix)
	case int64(length) > most:
		return Header{}, tensor.Errorf(tensor.ResourceExhausted, "the header takes %d bytes, and a limit of %d allows it %d; raise the limit", length, s.budget.limit, most)
	}
	text, err := s.next(int(length), 8+int64(length))
	if err != nil {
		return Header{}, err
	}
	metadata, records, err := parseHeader(text)
	if err != nil {
		return Header{}, invalid.Argument("the safetensors header cannot be read (%w); get a sound copy", err)
	}
	entries, err := layOut(records)
	return Header{metadata, entries}, err
}

// A record is an entry as the header has it.
type record struct {
	name, dtype    string
	shape, offsets []int
}

func parseHeader(text []byte) (metadata map[string]string, records []record, err error) {
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(text, &fields); err != nil {
		return nil, nil, err
	}
	for name, field := range fields {
		if name == metadataKey {
			err = json.Unmarshal(field, &metadata)
		} else {
			records = append(records, record{name: name})
			err = records[len(records)-1].parse(field)
		}
		if err != nil {
			return nil, nil, fmt.Errorf("%.200q: %w", name, err)
		}
	}
	return metadata, records, nil
}

// parse ignores other keys. It uses a map, since decoding into a struct would take a key of any case.
func (r *record) parse(text []byte) error {
	var keys map[string]json.RawMessage
	if err := json.Unmarshal(text, &keys); err != nil {
		return err
	}
	err := errors.Join(json.Unmarshal(keys["dtype"], &r.dtype), json.Unmarshal(keys["shape"], &r.shape), json.Unmarshal(keys["data_offsets"], &r.offsets))
	if err != nil || r.dtype == "" || r.shape == nil || len(r.offsets) != 2 {
		return errors.New("a tensor needs a dtype, a shape and two data_offsets")
	}
	return nil
}

// layOut puts the tensors in the order of their data, which must have no gaps.
func layOut(records []record) ([]Entry, error) {
	slices.SortFunc(records, func(a, b record) int {
		return cmp.Or(slices.Compare(a.offsets, b.offsets), cmp.Compare(a.name, b.name))
	})
	entries, end := make([]Entry, len(records)), 0
	for i, r := range records {
		e, err := r.entry()
		if err != nil {
			return nil, invalid.Argument("tensor %q: %w", r.name, err)
		}
		if e.size() > math.MaxInt/2-end || r.offsets[0] != end || r.offsets[1] != end+e.size() {
			return nil, tensor.Errorf(tensor.DataLoss, "tensor %q, %s, is said to lie at bytes %v, but needs %d bytes from %d on; get a sound copy",
				r.name, e.Type(), r.offsets, e.size(), end)
		}
		entries[i], end = e, end+e.size()
	}
	return entries, nil
}

func (r record) entry() (Entry, error) {
	e := Entry{Name: r.name, Shape: r.shape}
	switch known := TypeNamed(r.dtype); {
	case known != 0:
		e.DType = known
	case float8s[r.dtype] != nil:
		e.DType, e.Foreign, e.foreignSize = tensor.Float32, r.dtype, e.Shape.Len()
	default: // it can only be skipped, and the offsets say how far
		e.Foreign, e.foreignSize = r.dtype, max(r.offsets[1]-r.offsets[0], 0)
		return e, nil
	}
	_, err := e.Shape.Bytes(e.DType)
	return e, err
}

func (h Header) encode() ([]byte, error) {
	fields, end := map[string]any{}, 0
	for key, value := range h.Metadata {
		if !utf8.ValidString(key) || !utf8.ValidString(value) {
			return nil, invalid.Argument("the metadata %.200q: %.200q is not UTF-8; encode it, as with base64", key, value)
		}
	}
	if len(h.Metadata) > 0 {
		fields[metadataKey] = h.Metadata
	}
	for _, e := range h.Entries {
		if e.Name == metadataKey || !utf8.ValidString(e.Name) || fields[e.Name] != nil {
			return nil, errName(e.Name)
		}
		fields[e.Name] = map[string]any{
			"dtype": TypeName(e.DType), "shape": append([]int{}, e.Shape...), "data_offsets": [2]int{end, end + e.size()},
		}
		end += e.size()
	}
	text, err := json.Marshal(fields)
	text = append(text, "       "[:-len(text)&7]...)
	if len(text) > MaxHeader {
		return nil, invalid.Argument("the names and metadata take %d bytes, and the format allows %d; store large values as variables", len(text), MaxHeader)
	}
	return append(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text...), err
}

func errName(name string) error {
	return invalid.Argument("the file cannot hold the name %q; choose another", name)
}
