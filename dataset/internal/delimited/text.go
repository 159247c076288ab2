package delimited

import (
	"compress/gzip"
	"io"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/lockstep/lockstep/dataset/internal/table"
	"github.com/lockstep/lockstep/internal/plaintext"
	"github.com/lockstep/lockstep/tensor"
)

// openText returns a file's text as UTF-8, from an offset in that text. The caller closes the file.
func openText(source table.Source, offset int64) (*os.File, io.Reader, error) {
	file, err := source.Open()
	if err != nil {
		return nil, nil, err
	}
	text, err := seekText(file, offset)
	if err != nil {
		_ = file.Close() // it was only read
		return nil, nil, damaged(source, err)
	}
	return file, text, nil
}

func seekText(file *os.File, offset int64) (io.Reader, error) {
	var stored io.Reader = file
	var err error
	if strings.HasSuffix(strings.ToLower(file.Name()), ".gz") {
		stored, err = gzip.NewReader(file)
		if err != nil {
			return nil, err
		}
	} else if start, direct := textStart(file); direct {
		_, err = file.Seek(start+offset, io.SeekStart)
		return file, err
	}
	text := transform.NewReader(stored, unicode.BOMOverride(transform.Nop))
	_, err = io.CopyN(io.Discard, text, offset)
	return text, err
}

// textStart returns where the text begins, if its bytes are those of the file. A seek can then stand for reading.
func textStart(file *os.File) (start int64, direct bool) {
	var head [3]byte
	_, _ = file.ReadAt(head[:], 0) // a failure shows when the text is read
	if string(head[:]) == "\ufeff" {
		return int64(len(head)), true
	}
	return 0, head[0] < 0xfe
}

func damaged(source table.Source, err error) error {
	return tensor.Errorf(tensor.DataLoss, "%s cannot be read, so fetch or write it again: %w", plaintext.Of(source.Path), err)
}
