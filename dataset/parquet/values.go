package parquet

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/parquet-go/parquet-go/format"

	"github.com/lockstep/lockstep/tensor"
)

// values are those of a page: the bits of numbers, or strings of bytes. The strings stay valid when the next page is decoded.
type values struct {
	bits  []uint64
	bytes []string
}

func (v *values) len() int { return len(v.bits) + len(v.bytes) }

var errValues = errors.New("a page does not have the values that its header counts")

func errEncoding(encoding format.Encoding) error {
	if encoding == format.BitPacked {
		return tensor.Errorf(tensor.Unimplemented, "the encoding BIT_PACKED is obsolete; write the file again")
	}
	return errHeader
}

func (v *values) decode(l *leaf, encoding format.Encoding, data []byte, count int) (err error) {
	v.bits, v.bytes = v.bits[:0], v.bytes[:0]
	arrays := l.physical == format.ByteArray || l.physical == format.FixedLenByteArray
	switch {
	case count < 0 || l.size > 0 && (encoding == format.Plain || encoding == format.ByteStreamSplit) && len(data)/l.size < count:
		return errValues
	case encoding == format.Plain:
		return v.decodePlain(l, data, count)
	case encoding == format.ByteStreamSplit && l.size > 0:
		joined := make([]byte, count*l.size)
		for i := range joined {
			joined[i] = data[i%l.size*count+i/l.size]
		}
		return v.decodePlain(l, joined, count)
	case encoding == format.RLE && l.physical == format.Boolean:
		runs, _ := cutSized(data)
		v.bits, err = decodeRuns(v.bits, runs, 1, count)
		return err
	case encoding == format.DeltaBinaryPacked && (l.physical == format.Int32 || l.physical == format.Int64):
		v.bits, _, err = decodeDeltas(v.bits, data, count, l.size)
		return err
	case encoding == format.DeltaLengthByteArray && l.physical == format.ByteArray:
		return v.decodeLengths(data, count)
	case encoding == format.DeltaByteArray && arrays:
		return v.decodePrefixes(data, count, l.size)
	}
	return errEncoding(encoding)
}

func (v *values) decodePlain(l *leaf, data []byte, count int) error {
	switch l.physical {
	case format.Boolean:
		if count > 8*len(data) {
			return errValues
		}
		v.bits = unpack(v.bits, data, 1, count)
	case format.ByteArray:
		all := string(data)
		for range count {
			value, rest := cutSized(data)
			if value == nil {
				return errValues
			}
			end := len(all) - len(rest)
			v.bytes, data = append(v.bytes, all[end-len(value):end]), rest
		}
	case format.FixedLenByteArray:
		all := string(data)
		for i := range count {
			v.bytes = append(v.bytes, all[i*l.size:][:l.size])
		}
	default:
		v.bits = unpack(v.bits, data, 8*l.size, count)
	}
	return nil
}

// decodeLengths reads strings that follow all their lengths.
func (v *values) decodeLengths(data []byte, count int) error {
	lengths, data, err := decodeDeltas(nil, data, count, 4)
	if err != nil {
		return err
	}
	rest := string(data)
	for _, length := range lengths {
		if length > uint64(len(rest)) {
			return errValues
		}
		v.bytes, rest = append(v.bytes, rest[:length]), rest[length:]
	}
	return nil
}

// decodePrefixes reads strings that each begin with some bytes of the one before. Unless size is 0, all have that many.
func (v *values) decodePrefixes(data []byte, count, size int) error {
	prefixes, data, err := decodeDeltas(nil, data, count, 4)
	if err != nil {
		return err
	}
	if err := v.decodeLengths(data, count); err != nil {
		return err
	}
	last, total := "", 0
	for i, prefix := range prefixes {
		if prefix > uint64(len(last)) || total > maxPageBytes {
			return errValues
		}
		last = last[:prefix] + v.bytes[i]
		if size > 0 && len(last) != size {
			return errValues
		}
		v.bytes[i], total = last, total+len(last)
	}
	return nil
}

type word interface{ uint8 | uint32 | uint64 }

// unpack appends count numbers of so many bits, which lie from the low bit of each byte on. The data must have them.
func unpack[T word](out []T, data []byte, width, count int) []T {
	out = slices.Grow(out, count)
	mask := uint64(1)<<width - 1
	for i := range count {
		at, shift := i*width/8, i*width%8
		window := data[at:]
		if len(window) < 9 {
			var padded [9]byte
			copy(padded[:], window)
			window = padded[:]
		}
		out = append(out, T((binary.LittleEndian.Uint64(window)>>shift|uint64(window[8])<<(64-shift))&mask))
	}
	return out
}

// decodeRuns reads count numbers in the encoding RLE, whose runs either repeat one number or pack groups of eight.
func decodeRuns[T word](out []T, data []byte, width, count int) ([]T, error) {
	for out = out[:0]; len(out) < count; {
		header, n := binary.Uvarint(data)
		if n <= 0 || header>>32 != 0 {
			return nil, errValues
		}
		data = data[n:]
		length, left := int(header>>1), count-len(out)
		if header&1 == 1 {
			taken := min(8*length, left)
			if taken*width > 8*len(data) {
				return nil, errValues
			}
			out, data = unpack(out, data, width, taken), data[min(length*width, len(data)):]
			continue
		}
		size := (width + 7) / 8
		if size > len(data) {
			return nil, errValues
		}
		var value [1]T
		unpack(value[:0], data, width, 1)
		for range min(length, left) {
			out = append(out, value[0])
		}
		data = data[size:]
	}
	return out, nil
}

// decodeDeltas reads count numbers of a size in the encoding DELTA_BINARY_PACKED, and returns what follows them.
func decodeDeltas(out []uint64, data []byte, count, size int) (numbers []uint64, rest []byte, err error) {
	cut := false
	varint := func() uint64 {
		x, n := binary.Uvarint(data)
		cut, data = cut || n <= 0, data[max(n, 0):]
		return x
	}
	zigzag := func() uint64 {
		x := varint()
		return x>>1 ^ -(x & 1)
	}
	block, parts, total, first := varint(), varint(), varint(), zigzag()
	if cut || total != uint64(count) || block > maxPageValues || parts == 0 || block < parts || block/parts%8 != 0 {
		return nil, nil, errValues
	}
	mask, partLength := uint64(1)<<(8*size)-1, int(block/parts)
	for out = append(out[:0], first&mask); len(out) < count; {
		least := zigzag()
		if cut || uint64(len(data)) < parts {
			return nil, nil, errValues
		}
		widths := data[:parts]
		data = data[parts:]
		for _, width := range widths {
			start := len(out)
			taken := min(partLength, count-start)
			if taken == 0 {
				break
			}
			if width > 64 || taken*int(width) > 8*len(data) {
				return nil, nil, errValues
			}
			out, data = unpack(out, data, int(width), taken), data[min(partLength*int(width)/8, len(data)):]
			for i := start; i < len(out); i++ {
				out[i] = (out[i-1] + least + out[i]) & mask
			}
		}
	}
	return out, data, nil
}
