package parquet

import (
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"slices"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/snappy"
	"github.com/klauspost/compress/zstd"
	"github.com/parquet-go/parquet-go/format"
	"github.com/pierrec/lz4/v4"

	"github.com/lockstep/lockstep/tensor"
)

// codecs decompress pages, never to more than their stated size. All columns share the buffers, so a page is decoded before
// the next is read.
type codecs struct {
	stored, unpacked []byte
	zstd             *zstd.Decoder // made when it is first needed
}

func (c *codecs) buffer(size int) []byte {
	c.stored = slices.Grow(c.stored[:0], size)[:size]
	return c.stored
}

var errUnpacked = errors.New("a page does not decompress to its size")

func (c *codecs) decompress(codec format.CompressionCodec, data []byte, size int) (out []byte, err error) {
	if codec == format.Uncompressed {
		return data, nil
	}
	if size == 0 {
		return nil, nil
	}
	c.unpacked = slices.Grow(c.unpacked[:0], size)
	out = c.unpacked[:size:size]
	n := 0
	switch codec {
	case format.Snappy:
		n, err = snappy.DecodedLen(data)
		if err == nil && n == size {
			out, err = snappy.Decode(out, data)
		}
	case format.Gzip:
		var r io.Reader
		r, err = gzip.NewReader(bytes.NewReader(data))
		if err == nil {
			n, err = readAll(r, out)
		}
	case format.Brotli:
		n, err = readAll(brotli.NewReader(bytes.NewReader(data)), out)
	case format.Lz4Raw:
		n, err = lz4.UncompressBlock(data, out)
	case format.Zstd:
		out, err = c.unzstd(data, out)
		n = len(out)
	case format.LZO, format.Lz4:
		return nil, tensor.Errorf(tensor.Unimplemented, "the compression %v is obsolete; write the file with another, such as zstd", codec)
	}
	if err == nil && n != size {
		err = errUnpacked
	}
	return out, err
}

// readAll fills out, and then reads on to the end, where a checksum is.
func readAll(r io.Reader, out []byte) (int, error) {
	n, err := io.ReadFull(r, out)
	if err != nil {
		return n, err
	}
	more, err := io.Copy(io.Discard, io.LimitReader(r, 1))
	return n + int(more), err
}

func (c *codecs) unzstd(data, out []byte) (_ []byte, err error) {
	if c.zstd == nil {
		c.zstd, err = zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecodeAllCapLimit(true))
		if err != nil {
			return nil, err
		}
	}
	return c.zstd.DecodeAll(data, out[:0])
}

func (c *codecs) close() {
	if c.zstd != nil {
		c.zstd.Close()
	}
}
