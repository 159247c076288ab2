package parquet

import (
	"bufio"
	"errors"
	"fmt"
	"io"

	"github.com/parquet-go/parquet-go/encoding/thrift"
)

var errSize = errors.New("a size is larger than what holds it")

// decodeThrift reads a footer or a page's header from at most limit bytes, and returns how many it took.
func decodeThrift(from io.Reader, limit int64, value any) (size int64, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%v", cause)
		}
	}()
	counted := &io.LimitedReader{R: from, N: limit}
	buffered := bufio.NewReaderSize(counted, 512)
	var protocol thrift.CompactProtocol
	err = thrift.NewDecoder(bounded{protocol.NewReader(buffered), limit}).Decode(value)
	return limit - counted.N - int64(buffered.Buffered()), err
}

type thriftReader = thrift.Reader

// bounded keeps the decoder from allocating whatever a damaged length asks for.
type bounded struct {
	thriftReader
	limit int64
}

func (b bounded) ReadList() (thrift.List, error) {
	list, err := b.thriftReader.ReadList()
	if int64(list.Size) > b.limit {
		return thrift.List{}, errSize
	}
	return list, err
}

func (b bounded) ReadBytes() ([]byte, error) {
	size, err := b.ReadLength()
	if err != nil {
		return nil, err
	}
	if int64(size) > b.limit {
		return nil, errSize
	}
	data := make([]byte, size)
	_, err = io.ReadFull(b.Reader(), data)
	return data, err
}

func (b bounded) ReadString() (string, error) {
	data, err := b.ReadBytes()
	return string(data), err
}
