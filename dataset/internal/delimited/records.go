package delimited

import (
	"bufio"
	"compress/gzip"
	"encoding/csv"
	"errors"
	"io"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/lockstep/lockstep/dataset/internal/table"
	"github.com/lockstep/lockstep/internal/plaintext"
	"github.com/lockstep/lockstep/tensor"
)

// maxRow bounds the memory that an unclosed quote can take.
const maxRow = 64 << 20

var errLongRow = errors.New("the row is longer than 64 MiB, so a quote is probably not closed")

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

// A feed gives text to a csv.Reader, with the line ends that it knows, and only so much for one row.
type feed struct {
	text        io.Reader
	returns     bool // lines end with a carriage return alone
	read, limit int64
}

func (f *feed) Read(p []byte) (int, error) {
	if f.read > f.limit {
		return 0, errLongRow
	}
	n, err := f.text.Read(p)
	f.read += int64(n)
	if f.returns {
		for i, c := range p[:n] {
			if c == '\r' {
				p[i] = '\n'
			}
		}
	}
	return n, err
}

// records are the rows of a text that are not empty, with no spaces around their cells.
type records struct {
	feed   *feed
	reader *csv.Reader
	start  table.Position // of the text in its file
	after  table.Position // the last record
}

func newRecords(text io.Reader, separator rune, returns bool, start table.Position) *records {
	r := &records{feed: &feed{text: text, returns: returns}, start: start, after: start}
	r.reader = csv.NewReader(bufio.NewReaderSize(r.feed, 64<<10))
	r.reader.Comma = separator
	r.reader.FieldsPerRecord = -1
	r.reader.ReuseRecord = true
	r.reader.TrimLeadingSpace = separator != '\t' // which would count as space
	return r
}

// next returns a record that lasts until the next call. With an error, it has the cells before the wrong one.
func (r *records) next() ([]string, error) {
	for {
		r.feed.limit = r.feed.read + maxRow
		record, err := r.reader.Read()
		if err != nil {
			return record, err
		}
		last := len(record) - 1
		r.after.Offset = r.start.Offset + r.reader.InputOffset()
		r.after.Line = r.line(last) + int64(strings.Count(record[last], "\n"))
		empty := true
		for i, cell := range record {
			if cell != "" && (mayBeSpace(cell[0]) || mayBeSpace(cell[len(cell)-1])) {
				cell = strings.TrimSpace(cell)
				record[i] = cell
			}
			empty = empty && cell == ""
		}
		if !empty {
			return record, nil
		}
	}
}

func mayBeSpace(c byte) bool { return c <= ' ' || c >= 0x80 }

// line returns the line of the file on which a cell of the last record begins.
func (r *records) line(cell int) int64 {
	line, _ := r.reader.FieldPos(cell)
	return r.start.Line + int64(line)
}

// filled returns a record without the empty cells at its end.
func filled(record []string) []string {
	for len(record) > 0 && record[len(record)-1] == "" {
		record = record[:len(record)-1]
	}
	return record
}
