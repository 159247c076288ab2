package delimited

import (
	"cmp"
	"errors"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/lockstep/lockstep/dataset/internal/table"
	"github.com/lockstep/lockstep/internal/invalid"
)

// How a file is written is judged by its start: so many rows, within so many bytes.
const (
	sampleRows  = 1000
	sampleBytes = 1 << 20
)

var (
	separatorLine = regexp.MustCompile(`^"?(?i:sep)=([\t -!#-~])"?[,;\t]*(\r\n|\r|\n)`)
	indexName     = regexp.MustCompile(`^(Unnamed: \d+)?$`) // what pandas writes for its index, and reads that as
)

// A row is one of the sample's.
type row struct {
	cells []string
	line  int64
	after table.Position
}

// Open reads the start of a file, to find its separator, its header, and what its columns hold.
func Open(source table.Source, s Settings) (table.File, error) {
	f := &file{source: source, missing: s.Missing, separator: byte(s.Separator)}
	text, err := f.readStart()
	if err != nil {
		return nil, err
	}
	cut := len(text) == sampleBytes
	stated := separatorLine.FindStringSubmatch(text)
	if stated != nil {
		f.separator = cmp.Or(f.separator, stated[1][0])
		f.first = table.Position{Offset: int64(len(stated[0])), Line: 1}
		text = text[len(stated[0]):]
	}
	if f.separator == 0 {
		f.separator = f.likeliestSeparator(text, cut)
	}
	sample, broken := f.sample(text, f.separator, cut)
	if s.Names != nil {
		f.header = s.Names
	} else {
		sample, err = f.takeHeader(sample, int64(s.HeaderLine))
		if err != nil {
			return nil, cmp.Or(broken, err)
		}
	}
	if err := f.nameColumns(); err != nil {
		return nil, err
	}
	f.survey(sample, byte(s.DecimalMark))
	return f, nil
}

func (f *file) readStart() (string, error) {
	handle, text, err := openText(f.source, 0)
	if err != nil {
		return "", err
	}
	defer handle.Close() //nolint:errcheck // it is only read
	data, err := io.ReadAll(io.LimitReader(text, sampleBytes))
	if err != nil {
		return "", damaged(f.source, err)
	}
	start := string(data)
	if err := table.Mistaken(f.source.Path, start); err != nil {
		return "", err
	}
	if strings.Contains(start, "\x00") {
		return "", invalid.Argument("%s has zero bytes in it, so it is not UTF-8 text; save it as CSV in UTF-8", table.Name(f))
	}
	return start, nil
}

// sample returns the first rows that can be read, and the error of the first one that cannot.
func (f *file) sample(text string, separator byte, cut bool) (sample []row, broken error) {
	r := newRecords(strings.NewReader(text), separator, f.first)
	for range sampleRows {
		record, err := r.next()
		switch {
		case errors.Is(err, io.EOF) || cut && r.after.Offset-f.first.Offset == int64(len(text)): // the last row may be cut
			return sample, broken
		case cut && len(sample) > 0 && errors.Is(err, errUnclosed): // it may be closed beyond the cut
			return sample, broken
		case err == nil:
			sample = append(sample, row{slices.Clone(record), r.first, r.after})
		default:
			broken = cmp.Or(broken, f.explain(r, len(record), err))
			r.skipLine()
		}
	}
	return sample, broken
}

// likeliestSeparator returns the one that puts the most lines in rows of the same number of cells. Rows would not do as the
// measure, since a wrong separator makes one of each line within quotes. Commas lose a tie, since they also stand in numbers and names.
func (f *file) likeliestSeparator(text string, cut bool) byte {
	best, most := byte(','), int64(0)
	for _, separator := range []byte("\t;,|") {
		sample, _ := f.sample(text, separator, cut)
		cells, lines := usualLength(sample)
		if cells < 2 || separator == '|' && len(sample[0].cells) != cells { // then they are lists
			continue
		}
		if lines > most {
			best, most = separator, lines
		}
	}
	return best
}

// usualLength returns the number of cells whose rows take the most lines, and how many those are.
func usualLength(sample []row) (cells int, lines int64) {
	counts := map[int]int64{}
	for _, r := range sample {
		counts[len(r.cells)] += r.after.Line - r.line + 1
		if counts[len(r.cells)] > lines {
			cells, lines = len(r.cells), counts[len(r.cells)]
		}
	}
	return cells, lines
}

// takeHeader returns the rows below the header. Unless its line is given, that is the first row as wide as the table.
func (f *file) takeHeader(sample []row, line int64) ([]row, error) {
	if len(sample) == 0 {
		return nil, invalid.Argument("%s is empty, or has no whole row in its first MiB; give a file with a header", table.Name(f))
	}
	usual, _ := usualLength(sample)
	widths := map[int]int{}
	for _, r := range sample {
		if len(r.cells) == usual {
			widths[len(filled(r.cells))]++
		}
	}
	width := 0
	for w := range widths {
		width = max(width, w)
	}
	at := slices.IndexFunc(sample, func(r row) bool {
		if line > 0 {
			return r.line == line
		}
		return len(filled(r.cells)) >= width && !strings.HasPrefix(r.cells[0], "# ")
	})
	if at < 0 && line > 0 {
		return nil, invalid.Argument("%s has no row that begins on line %d; give the header's line, counted from 1", table.Name(f), line)
	}
	at = max(at, 0)
	header, below := sample[at], sample[at+1:]
	if line == 0 && looksLikeData(header.cells, below) {
		at = slices.IndexFunc(sample[:at], func(r row) bool { return len(filled(r.cells)) > 1 && !looksLikeData(r.cells, sample[at:]) })
		if at < 0 {
			return nil, invalid.Argument("%s, line %d: %.60q looks like data, not a header; name the columns with tabular.WithColumnNames, "+
				"or if these are their names, say so with tabular.WithHeaderLine", table.Name(f), header.line, strings.Join(header.cells, string(f.separator)))
		}
		header, below = sample[at], sample[at+1:] // of which some are too long, as reading them will say
	}
	if !utf8.ValidString(strings.Join(header.cells, " ")) {
		return nil, invalid.Argument("%s, line %d: the header is not UTF-8; save the file as CSV in UTF-8", table.Name(f), header.line)
	}
	f.first = header.after
	for _, name := range filled(header.cells) {
		f.header = append(f.header, strings.Clone(name)) // or it would keep a block of the file alive
	}
	return below, nil
}

// looksLikeData reports whether a row has numbers, and no names above columns of numbers. The names 0, 1, 2 and so on are pandas' own.
func looksLikeData(cells []string, below []row) bool {
	numbers, counting := 0, true
	for i, cell := range cells {
		_, number := table.MarkOf(cell)
		if number {
			counting = counting && cell == strconv.Itoa(numbers)
			numbers++
		} else if !table.IsMissing(cell) && len(below) > 0 && i < len(below[0].cells) {
			_, numberBelow := table.MarkOf(below[0].cells[i])
			if numberBelow {
				return false
			}
		}
	}
	return numbers > 0 && (!counting || numbers < 3)
}

func (f *file) nameColumns() error {
	seen := map[string]int{}
	for place, name := range f.header {
		if indexName.MatchString(name) {
			continue
		}
		if seen[name] > 0 {
			return invalid.Argument("%s, line %d: columns %d and %d are both named %.60q; rename one", table.Name(f), f.first.Line, seen[name], place+1, name)
		}
		seen[name] = place + 1
		f.columns = append(f.columns, table.Column{Name: name})
		f.places = append(f.places, place)
	}
	return nil
}
