package delimited

import (
	"encoding/binary"
	"errors"
	"io"
	"math/bits"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/dataset/internal/table"
)

const (
	blockSize = 64 << 10
	maxRow    = 64 << 20 // bounds the memory that an unclosed quote can take
)

// A syntaxError says why a cell cannot be read.
type syntaxError string

func (e syntaxError) Error() string { return string(e) }

const (
	errUnclosed   syntaxError = "a quote is not closed"
	errAfterQuote syntaxError = "a quote is not closed, or text follows the closing one"
	errLongRow    syntaxError = "the row is longer than 64 MiB, so a quote is probably not closed"
)

var errNeedsMore = errors.New("the row may go on in the next block")

// records are the rows of a text that are not empty, with no spaces around their cells. They are those of RFC 4180, but a line
// may also end with CR or LF alone, and a quote within a plain cell is text. encoding/csv, which copies each row twice, takes half of
// the time of loading a table. Here cells are parts of one string for a block of rows.
type records struct {
	source    io.Reader // nil once it has ended
	buffer    []byte
	text      string // read, but not yet taken
	separator byte
	stops     [256]bool // the bytes that end a plain cell
	oneColumn bool      // a row of empty quotes is a missing value, as pandas writes it

	cells  []string
	breaks []int          // for each line break within the record, its cell
	first  int64          // the record's line
	after  table.Position // the place after the record
}

func newRecords(source io.Reader, separator byte, start table.Position) *records {
	r := &records{source: source, separator: separator, after: start}
	r.stops[separator], r.stops['\n'], r.stops['\r'] = true, true, true
	return r
}

// next returns a record, whose slice lasts until the next call. With a syntaxError, it has the cells before the wrong one.
func (r *records) next() ([]string, error) {
	for r.text != "" || r.source != nil {
		r.first = r.after.Line + 1
		size, err := r.split()
		if err == errNeedsMore { //nolint:errorlint // it is never wrapped
			if err := r.fill(); err != nil {
				return r.cells, err
			}
			continue
		}
		if err != nil {
			return r.cells, err
		}
		row := r.text[:size]
		r.text = r.text[size:]
		r.after = table.Position{Offset: r.after.Offset + int64(size), Line: r.first + int64(len(r.breaks))}
		if len(filled(r.cells)) > 0 || r.oneColumn && strings.HasPrefix(row, `"`) {
			return r.cells, nil
		}
	}
	return nil, io.EOF
}

// skipLine goes on after a syntaxError.
func (r *records) skipLine() {
	size := strings.IndexAny(r.text, "\r\n") + 1
	if size == 0 {
		size = len(r.text)
	} else if strings.HasPrefix(r.text[size-1:], "\r\n") {
		size++
	}
	r.text = r.text[size:]
	r.after = table.Position{Offset: r.after.Offset + int64(size), Line: r.first}
}

// fill at least doubles the text, so that a long row is split only a few times.
func (r *records) fill() error {
	if len(r.text) >= maxRow {
		return errLongRow
	}
	size := max(blockSize, 2*len(r.text))
	r.buffer = slices.Grow(append(r.buffer[:0], r.text...), size-len(r.text))
	for len(r.buffer) < size && r.source != nil {
		n, err := r.source.Read(r.buffer[len(r.buffer):size])
		r.buffer = r.buffer[:len(r.buffer)+n]
		if errors.Is(err, io.EOF) {
			r.source = nil
		} else if err != nil {
			return err
		}
	}
	r.text = string(r.buffer)
	return nil
}

// split finds the cells of the text's first row, and returns its size.
func (r *records) split() (size int, err error) {
	r.cells, r.breaks = r.cells[:0], r.breaks[:0]
	text := r.text
	const byteOrderMark = "\ufeff" // begins a row where files have been joined
	for i := len(text) - len(strings.TrimPrefix(text, byteOrderMark)); ; i++ {
		for i < len(text) && text[i] == ' ' {
			i++
		}
		var cell string
		if i < len(text) && text[i] == '"' {
			cell, i, err = r.quoted(i + 1)
			if err != nil {
				return 0, err
			}
		} else {
			start := i
			i = r.plainEnd(text, i)
			cell = text[start:i]
		}
		if cell != "" && (mayBeSpace(cell[0]) || mayBeSpace(cell[len(cell)-1])) {
			cell = strings.TrimSpace(cell)
		}
		r.cells = append(r.cells, cell)
		switch {
		case i+1 >= len(text) && r.source != nil:
			return 0, errNeedsMore
		case i == len(text):
			return i, nil
		case text[i] == r.separator:
		case strings.HasPrefix(text[i:], "\r\n"):
			return i + 2, nil
		default:
			return i + 1, nil
		}
	}
}

// plainEnd returns where the plain cell at i ends. It passes eight bytes at a time that have no separator and none up to CR.
func (r *records) plainEnd(text string, i int) int {
	const ones, highs = 0x0101010101010101, 0x8080808080808080
	for ; i+8 <= len(text); i += 8 {
		word := binary.LittleEndian.Uint64([]byte(text[i : i+8]))
		other := word ^ ones*uint64(r.separator)
		found := ((other-ones)&^other | (word-ones*('\r'+1))&^word) & highs
		if found != 0 {
			i += bits.TrailingZeros64(found) / 8
			break
		}
	}
	for i < len(text) && !r.stops[text[i]] {
		i++
	}
	return i
}

var unquoter = strings.NewReplacer(`""`, `"`, "\r\n", "\n", "\r", "\n")

// quoted returns the cell that starts after a quote, and where it ends.
func (r *records) quoted(start int) (cell string, end int, err error) {
	text := r.text
	for end = start; ; end++ {
		n := strings.IndexByte(text[end:], '"')
		if n < 0 && r.source != nil {
			return "", 0, errNeedsMore
		}
		if n < 0 {
			return "", 0, errUnclosed
		}
		end += n + 1
		if end == len(text) || text[end] != '"' {
			break
		}
	}
	cell = text[start : end-1]
	for end < len(text) && text[end] == ' ' && r.separator != ' ' {
		end++
	}
	if end < len(text) && !r.stops[text[end]] {
		return "", 0, errAfterQuote
	}
	if strings.ContainsAny(cell, "\"\r\n") {
		cell = unquoter.Replace(cell)
		for range strings.Count(cell, "\n") {
			r.breaks = append(r.breaks, len(r.cells))
		}
	}
	return cell, end, nil
}

// mayBeSpace is also true for the bytes of characters beyond ASCII.
func mayBeSpace(c byte) bool { return int8(c) <= ' ' }

// line returns the line of the file on which a cell of the last record begins.
func (r *records) line(cell int) int64 {
	before, _ := slices.BinarySearch(r.breaks, cell)
	return r.first + int64(before)
}

// filled returns a record without the empty cells at its end.
func filled(record []string) []string {
	for len(record) > 0 && record[len(record)-1] == "" {
		record = record[:len(record)-1]
	}
	return record
}
