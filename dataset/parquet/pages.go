package parquet

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"math/bits"
	"slices"

	"github.com/parquet-go/parquet-go/format"
)

// A page may have this many values, and bytes. Writers aim at about a MiB.
const (
	maxPageValues = 1 << 27
	maxPageBytes  = 1 << 30
)

// pages decode a column's chunks, a page at a time. parquet-go's own reader believes the sizes that a file states, and doubles its
// buffer without end for a damaged LZ4 page. Here each size is checked against another before anything is allocated.
type pages struct {
	*leaf
	file       io.ReaderAt
	codecs     *codecs
	rest       chunk // what has not been read of it
	dictionary values

	// The current page has levels for each slot, if the leaf has any, and a value or an index for each slot that is defined.
	slots                    int
	repetitions, definitions []uint8
	indexed                  bool
	indices                  []uint32
	values                   values
}

var errHeader = errors.New("a page's header is not valid")

// turn goes to the next page. If that is known to have no more rows than are to be skipped, it returns their number instead of
// reading it. The page then has no slots, as a dictionary's has none.
func (p *pages) turn(skip int64) (passed int64, err error) {
	p.slots = 0
	if p.rest.values <= 0 {
		return 0, errors.New("it has fewer values than rows")
	}
	var header format.PageHeader
	headerSize, err := decodeThrift(io.NewSectionReader(p.file, p.rest.start, p.rest.size), p.rest.size, &header)
	if err != nil {
		return 0, err
	}
	start, size, unpacked := p.rest.start+headerSize, int64(header.CompressedPageSize), int64(header.UncompressedPageSize)
	p.rest.start, p.rest.size = start+size, p.rest.size-headerSize-size
	slots := int64(header.DataPageHeader.V.NumValues)
	if header.Type == format.DataPageV2 {
		slots = int64(header.DataPageHeaderV2.V.NumValues)
	}
	if size < 0 || p.rest.size < 0 || unpacked < 0 || unpacked > min(p.rest.unpacked, maxPageBytes) || slots < 0 || slots > min(p.rest.values, maxPageValues) {
		return 0, errSize
	}
	p.rest.values -= slots
	if header.Type != format.DictionaryPage && p.element == 0 && slots <= skip {
		return slots, nil
	}
	data := p.codecs.buffer(int(size))
	if _, err := p.file.ReadAt(data, start); err != nil {
		return 0, err
	}
	if header.CRC != 0 && uint32(header.CRC) != crc32.ChecksumIEEE(data) {
		return 0, errors.New("a page does not have its checksum")
	}
	switch {
	case header.Type == format.DictionaryPage && header.DictionaryPageHeader.Valid:
		data, err = p.codecs.decompress(p.rest.codec, data, int(unpacked))
		if err != nil {
			return 0, err
		}
		return 0, p.dictionary.decode(p.leaf, format.Plain, data, int(header.DictionaryPageHeader.V.NumValues))
	case header.Type == format.DataPage && header.DataPageHeader.Valid:
		return 0, p.decodeV1(&header.DataPageHeader.V, data, int(unpacked))
	case header.Type == format.DataPageV2 && header.DataPageHeaderV2.Valid:
		return 0, p.decodeV2(&header.DataPageHeaderV2.V, data, int(unpacked))
	}
	return 0, errHeader
}

// decodeV1 takes a page that is compressed as a whole, and whose levels follow their sizes.
func (p *pages) decodeV1(header *format.DataPageHeader, data []byte, unpacked int) error {
	data, err := p.codecs.decompress(p.rest.codec, data, unpacked)
	if err != nil {
		return err
	}
	var repetitions, definitions []byte
	if p.element > 0 {
		if header.RepetitionLevelEncoding != format.RLE {
			return errEncoding(header.RepetitionLevelEncoding)
		}
		repetitions, data = cutSized(data)
	}
	if p.defined > 0 {
		if header.DefinitionLevelEncoding != format.RLE {
			return errEncoding(header.DefinitionLevelEncoding)
		}
		definitions, data = cutSized(data)
	}
	return p.decode(int(header.NumValues), repetitions, definitions, header.Encoding, data)
}

// decodeV2 takes a page whose levels are never compressed.
func (p *pages) decodeV2(header *format.DataPageHeaderV2, data []byte, unpacked int) (err error) {
	first := int(header.RepetitionLevelsByteLength)
	second := first + int(header.DefinitionLevelsByteLength)
	if first < 0 || second < first || second > min(len(data), unpacked) {
		return errSize
	}
	body := data[second:]
	if !header.IsCompressed.Valid || header.IsCompressed.V {
		body, err = p.codecs.decompress(p.rest.codec, body, unpacked-second)
		if err != nil {
			return err
		}
	}
	return p.decode(int(header.NumValues), data[:first], data[first:second], header.Encoding, body)
}

// cutSized returns the bytes whose number comes first, and the rest. Both are empty if there are not so many.
func cutSized(data []byte) (sized, rest []byte) {
	if len(data) < 4 || int64(binary.LittleEndian.Uint32(data)) > int64(len(data)-4) {
		return nil, nil
	}
	end := 4 + int(binary.LittleEndian.Uint32(data))
	return data[4:end], data[end:]
}

func (p *pages) decode(slots int, repetitions, definitions []byte, encoding format.Encoding, data []byte) (err error) {
	count := slots
	if p.element > 0 {
		p.repetitions, err = decodeRuns(p.repetitions, repetitions, 1, slots)
		if err != nil {
			return err
		}
	}
	if p.defined > 0 {
		p.definitions, err = decodeRuns(p.definitions, definitions, bits.Len8(p.defined), slots)
		if err != nil {
			return err
		}
		count = bytes.Count(p.definitions, []byte{p.defined})
	}
	p.indexed = encoding == format.RLEDictionary || encoding == format.PlainDictionary //nolint:staticcheck // older files have it
	switch {
	case count == 0:
	case p.indexed:
		err = p.decodeIndices(data, count)
	default:
		err = p.values.decode(p.leaf, encoding, data, count)
	}
	p.slots = slots
	return err
}

func (p *pages) decodeIndices(data []byte, count int) (err error) {
	if len(data) == 0 || data[0] > 32 {
		return errValues
	}
	p.indices, err = decodeRuns(p.indices, data[1:], int(data[0]), count)
	if err == nil && int64(slices.Max(p.indices)) >= int64(p.dictionary.len()) {
		err = errors.New("a value is not in the dictionary")
	}
	return err
}
