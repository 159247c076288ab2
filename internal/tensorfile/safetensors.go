package tensorfile

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"io"
	"maps"
	"math"
	"slices"
	"unicode/utf8"

	"github.com/nlpodyssey/safetensors"

	"github.com/lockstep/lockstep/tensor"
)

// maxHeader is the limit that the format's reference implementation sets.
const maxHeader = 100_000_000

var safetensorsTypes = []safetensors.DType{
	tensor.Bool: safetensors.BOOL,
	tensor.Int8: safetensors.I8, tensor.Int16: safetensors.I16, tensor.Int32: safetensors.I32, tensor.Int64: safetensors.I64,
	tensor.Uint8: safetensors.U8, tensor.Uint16: safetensors.U16, tensor.Uint32: safetensors.U32, tensor.Uint64: safetensors.U64,
	tensor.Float16: safetensors.F16, tensor.BFloat16: safetensors.BF16, tensor.Float32: safetensors.F32, tensor.Float64: safetensors.F64,
}

// ReadSafetensors reads a file's tensors one after another, each into memory of its own.
func ReadSafetensors(r io.Reader) (map[string]*tensor.Tensor, error) {
	s, err := newSource(r)
	if err != nil {
		return nil, err
	}
	infos, err := readHeader(s)
	if err != nil {
		return nil, err
	}
	entries, size, err := layOut(infos)
	if err != nil {
		return nil, err
	}
	tensors, expected := map[string]*tensor.Tensor{}, s.offset+size
	for _, e := range entries {
		if tensors[e.name], err = s.tensor(e.dtype, e.shape, binary.LittleEndian, expected); err != nil {
			return nil, err
		}
	}
	return tensors, s.end()
}

func readHeader(s *source) (map[string]*safetensors.TensorInfo, error) {
	prefix, err := s.next(8, 8)
	if err != nil {
		return nil, err
	}
	length := binary.LittleEndian.Uint64(prefix)
	if bytes.HasPrefix(prefix, []byte("PK\x03\x04")) && length > maxHeader {
		return nil, invalid("this is a zip archive, as torch.save writes, and not a safetensors file; save it with safetensors.torch.save_file")
	}
	if length > maxHeader {
		return nil, invalid("this is not a safetensors file: it begins with %q, and not with the length of a header", prefix)
	}
	header, err := s.next(int(length), 8+int64(length))
	if err != nil {
		return nil, err
	}
	var metadata safetensors.Metadata
	if err := json.Unmarshal(header, &metadata); err != nil {
		return nil, invalid("this is not a safetensors file that can be read: in its header, %w", err)
	}
	return metadata.Tensors(), nil
}

type entry struct {
	name  string
	dtype tensor.DType
	shape tensor.Shape
}

// layOut puts the tensors in the order of their data, which must have no gaps, and returns its size.
func layOut(infos map[string]*safetensors.TensorInfo) (entries []entry, end int64, err error) {
	for _, name := range slices.SortedFunc(maps.Keys(infos), func(a, b string) int {
		return cmp.Or(slices.Compare(infos[a].DataOffsets[:], infos[b].DataOffsets[:]), cmp.Compare(a, b))
	}) {
		info := infos[name]
		e := entry{name: name, dtype: tensor.DType(1 + slices.Index(safetensorsTypes[1:], info.DType))}
		for _, length := range info.Shape {
			e.shape = append(e.shape, int(min(length, math.MaxInt)))
		}
		size, err := e.shape.Bytes(e.dtype)
		if err != nil {
			return nil, 0, invalid("tensor %q: %w", name, err)
		}
		if int64(size) > math.MaxInt64/2-end || info.DataOffsets != [2]uint64{uint64(end), uint64(end) + uint64(size)} {
			return nil, 0, tensor.Errorf(tensor.DataLoss, "tensor %q, %v%v, is said to lie at bytes %v, but needs %d bytes from %d on; get a sound copy",
				name, e.dtype, e.shape, info.DataOffsets, size, end)
		}
		entries, end = append(entries, e), end+int64(size)
	}
	return entries, end, nil
}

// WriteSafetensors writes the tensors. The same tensors always give the same bytes.
func WriteSafetensors(w io.Writer, tensors map[string]*tensor.Tensor) error {
	views := map[string]view{}
	for name, t := range tensors {
		if name == "__metadata__" || !utf8.ValidString(name) {
			return invalid("safetensors cannot hold the name %q; choose another", name)
		}
		views[name] = view{t}
	}
	return safetensors.SerializeToWriter(views, nil, w)
}

// view stands in for the library's TensorView, which cannot hold a scalar.
type view struct{ tensor *tensor.Tensor }

func (v view) DType() safetensors.DType { return safetensorsTypes[v.tensor.DType()] }
func (v view) DataLen() uint64          { return uint64(len(v.tensor.Bytes())) }

func (v view) Shape() []uint64 {
	shape := []uint64{}
	for _, length := range v.tensor.Shape() {
		shape = append(shape, uint64(length))
	}
	return shape
}

func (v view) Data() []byte {
	if isNative(binary.LittleEndian) {
		return v.tensor.Bytes()
	}
	data := bytes.Clone(v.tensor.Bytes())
	swapUnlessNative(data, v.tensor.DType(), binary.LittleEndian)
	return data
}
