package tensorboard

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"io"
	"math/bits"
	"os"
	"path/filepath"
	"sync"
	"time"
)

// An event file is a TFRecord file. Each record is a length, its checksum, so many bytes and their checksum.
const (
	lengthSize   = 8
	checksumSize = 4
)

const (
	bufferSize = 64 << 10
	flushDelay = time.Second // the longest that a record stays in the buffer
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// checksum is the format's masked CRC.
func checksum(data []byte) uint32 {
	return bits.RotateLeft32(crc32.Checksum(data, castagnoli), -15) + 0xa282ead8
}

// A recordFile is written by one goroutine, and flushed by a timer too, since the next record may be an hour away.
type recordFile struct {
	file     *os.File
	isListed bool           // durably, in its folder
	flushes  sync.WaitGroup // counts the timers that have neither finished nor been stopped

	mu     sync.Mutex    // guards what follows
	buffer *bufio.Writer // it keeps its first error, so the timer's is returned by the next call
	timer  *time.Timer   // not nil if the buffer holds anything
}

func createRecordFile(path string) (*recordFile, error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return nil, err
	}
	return &recordFile{file: file, buffer: bufio.NewWriterSize(file, bufferSize)}, nil
}

func (f *recordFile) write(data []byte) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.timer == nil {
		f.flushes.Add(1)
		f.timer = time.AfterFunc(flushDelay, func() {
			defer f.flushes.Done()
			_ = f.flush()
		})
	}
	record := binary.LittleEndian.AppendUint64(f.buffer.AvailableBuffer(), uint64(len(data)))
	record = binary.LittleEndian.AppendUint32(record, checksum(record))
	record = append(record, data...)
	record = binary.LittleEndian.AppendUint32(record, checksum(data))
	_, err := f.buffer.Write(record)
	return err
}

func (f *recordFile) flush() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.timer != nil && f.timer.Stop() {
		f.flushes.Done()
	}
	f.timer = nil
	return f.buffer.Flush()
}

func (f *recordFile) sync() error {
	if err := f.flush(); err != nil {
		return err
	}
	if !f.isListed {
		run := filepath.Dir(f.file.Name())
		syncFolder(run)
		syncFolder(filepath.Dir(run))
		f.isListed = true
	}
	return f.file.Sync()
}

// syncFolder ignores errors, since some systems cannot do it.
func syncFolder(path string) {
	folder, err := os.Open(path)
	if err == nil {
		_ = folder.Sync()
		_ = folder.Close()
	}
}

func (f *recordFile) close() error {
	_ = f.flush() // to stop the timer; sync has told of any error
	f.flushes.Wait()
	return f.file.Close()
}

// readRecords lends each record to visit. Like TensorBoard, it takes one that is cut off, or whose length is damaged, for the file's end.
func readRecords(path string, visit func(record []byte)) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close() //nolint:errcheck // it is only read
	reader := bufio.NewReaderSize(file, bufferSize)
	var record bytes.Buffer // it grows with what the file has, and not with what a length claims
	limited := &io.LimitedReader{R: reader}
	next := func(size int64) bool {
		record.Reset()
		limited.N = size
		_, err = record.ReadFrom(limited)
		return err == nil && limited.N == 0
	}
	for next(lengthSize + checksumSize) {
		header := record.Bytes()
		length := int64(binary.LittleEndian.Uint64(header))
		if length < 0 || binary.LittleEndian.Uint32(header[lengthSize:]) != checksum(header[:lengthSize]) || !next(length+checksumSize) {
			break
		}
		visit(record.Bytes()[:length])
	}
	return err
}
