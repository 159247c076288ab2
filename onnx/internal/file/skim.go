package file

import (
	"bufio"
	"encoding/binary"
	"io"
	"math"
	"os"

	"google.golang.org/protobuf/encoding/protowire"
)

// pathToElements is the numbers of the fields that lead from a model to the elements of its initializers.
var pathToElements = []protowire.Number{7, 5, 9}

type extent struct{ offset, size int64 }

// A skimmer copies an encoded model, but leaves out the elements of large initializers.
type skimmer struct {
	file         *os.File
	reader       *bufio.Reader
	offset       int64
	initializers int
	skipped      map[int]extent // by the initializer's index
}

// skim returns nil for a file that it cannot follow. decodeModel says what is wrong with that, if anything.
func skim(file *os.File, size int64) (data []byte, skipped map[int]extent) {
	k := skimmer{file: file, reader: bufio.NewReader(io.NewSectionReader(file, 0, size)), skipped: map[int]extent{}}
	data, ok := k.message(size, pathToElements)
	if !ok {
		return nil, nil
	}
	return data, k.skipped
}

// message copies the fields up to an offset.
func (k *skimmer) message(end int64, path []protowire.Number) (data []byte, ok bool) {
	for k.offset < end {
		number, header, size := k.field()
		if header == nil || size < 0 || size > end-k.offset {
			return nil, false
		}
		switch onPath := number == path[0]; {
		case onPath && len(path) > 1:
			inner, ok := k.message(k.offset+size, path[1:])
			if !ok {
				return nil, false
			}
			if len(path) == 2 {
				k.initializers++
			}
			data = protowire.AppendBytes(protowire.AppendTag(data, number, protowire.BytesType), inner)
			continue
		case onPath && size >= leastDeferred:
			k.skipped[k.initializers] = extent{k.offset, size}
			k.offset += size
			k.reader.Reset(io.NewSectionReader(k.file, k.offset, math.MaxInt64-k.offset))
			continue
		case onPath: // the last of several counts
			delete(k.skipped, k.initializers)
		}
		data = append(append(data, header...), make([]byte, size)...)
		if _, err := io.ReadFull(k.reader, data[len(data)-int(size):]); err != nil {
			return nil, false
		}
		k.offset += size
	}
	return data, true
}

// field reads the start of one, and returns how many of its bytes follow. A field of another type than bytes is all start, and is
// given the number 0. The start is valid until the next read, and nil if it makes no sense.
func (k *skimmer) field() (number protowire.Number, start []byte, size int64) {
	ahead, _ := k.reader.Peek(2 * binary.MaxVarintLen64) // the file may end sooner
	number, kind, tagLength := protowire.ConsumeTag(ahead)
	if tagLength < 0 {
		return 0, nil, 0
	}
	following, length := protowire.ConsumeVarint(ahead[tagLength:])
	if kind != protowire.BytesType {
		number, following, length = 0, 0, protowire.ConsumeFieldValue(number, kind, ahead[tagLength:])
	}
	if length < 0 {
		return 0, nil, 0
	}
	skipped, _ := k.reader.Discard(tagLength + length) // which has been peeked at
	k.offset += int64(skipped)
	return number, ahead[:skipped], int64(following)
}
