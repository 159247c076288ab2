package tabular

import (
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/lockstep/lockstep/dataset/internal/delimited"
	"github.com/lockstep/lockstep/dataset/internal/table"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/option"
)

type csvSettings struct{ delimited.Settings }

// An Option decides what [OpenCSV] would otherwise judge by the start of each file.
type Option func(*csvSettings)

// WithSeparator sets what stands between cells. By default that is a comma, a semicolon, a tab or a bar, whichever fits the file.
func WithSeparator(separator rune) Option { return func(s *csvSettings) { s.Separator = separator } }

// WithDecimalMark says that numbers are written with '.' or with ','. The other of the two may then separate thousands.
func WithDecimalMark(mark rune) Option { return func(s *csvSettings) { s.DecimalMark = mark } }

// WithHeaderLine says on which line the header is, counted from 1. By default it is the first row that is as wide as the table.
func WithHeaderLine(line int) Option { return func(s *csvSettings) { s.HeaderLine = line } }

// WithColumnNames names the columns of files that have no header.
func WithColumnNames(names ...string) Option {
	return func(s *csvSettings) { s.Names = slices.Clone(names) }
}

// WithMissing names words that stand for a missing value in any column. Without it, only an empty cell is a missing
// category, since "NA" may be a real one. Among numbers, NA, N/A, NaN, null, None and ? are always missing.
func WithMissing(words ...string) Option {
	return func(s *csvSettings) { s.Missing = append(s.Missing, words...) }
}

// OpenCSV reads the headers of CSV and TSV files. Each path is a file, a pattern as for [filepath.Glob], or a folder, which
// stands for the .csv and .tsv files in and below it. The paths keep their order, and the files of each are in the order of their
// names. A file whose name ends with .gz is decompressed.
func OpenCSV(paths []string, options ...Option) (*Files, error) {
	var s csvSettings
	option.Apply(&s, options)
	switch {
	case strings.ContainsRune("\"\r\n", s.Separator) || s.Separator < 0 || s.Separator >= utf8.RuneSelf:
		return nil, invalid.Argument("%q cannot separate cells; choose an ASCII character other than a quote or a line break", s.Separator)
	case s.DecimalMark != 0 && s.DecimalMark != '.' && s.DecimalMark != ',':
		return nil, invalid.Argument("the decimal mark is %q; choose '.' or ','", s.DecimalMark)
	case s.HeaderLine < 0 || s.HeaderLine > 0 && s.Names != nil:
		return nil, invalid.Argument("the header is to be on line %d; give either a line from 1 on, or the names for files without a header", s.HeaderLine)
	}
	sources, err := table.Find(paths, func(name string) bool {
		extension := filepath.Ext(strings.TrimSuffix(strings.ToLower(name), ".gz"))
		return extension == ".csv" || extension == ".tsv"
	})
	if err != nil {
		return nil, err
	}
	files := make([]table.File, len(sources))
	for i, source := range sources {
		files[i], err = delimited.Open(source, s.Settings)
		if err != nil {
			return nil, err
		}
	}
	return (*Files)(table.NewSet(files)), nil
}
