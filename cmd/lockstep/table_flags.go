package main

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/dataset/parquet"
	"github.com/lockstep/lockstep/dataset/tabular"
)

// tableFlags say how tables are read, and how their columns become inputs.
type tableFlags struct {
	separator, decimalMark string
	headerLine             int
	columns, missingWords  []string

	ignore                 []string
	hash                   map[string]int
	missing, listSeparator string

	// Only training has these.
	categories          []string
	standardize, stream bool
	shuffleWindow       int
}

var (
	tableFlagNames    = []string{"ignore", "missing", "hash", "list-separator", "separator", "decimal-mark", "header-line", "columns", "missing-words"}
	learningFlagNames = []string{"standardize", "categories", "stream"}
)

func (f *tableFlags) addTo(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringSliceVar(&f.ignore, "ignore", nil, "`columns` that a model with one input is not to take, with commas between")
	flags.StringVar(&f.missing, "missing", "", "what stands in for a missing number: mean, or a `number` (default an error)")
	flags.StringToIntVar(&f.hash, "hash", nil, "`COLUMN=ROWS` for each column whose values are hashed to ids, for a table of so many rows")
	flags.StringVar(&f.listSeparator, "list-separator", "", "`text` between the items of a cell, in the columns whose inputs take several ids")
	flags.StringVar(&f.separator, "separator", "", "`character` between the cells of a CSV file, or tab (default whichever fits)")
	flags.StringVar(&f.decimalMark, "decimal-mark", "", "decimal `mark` of a CSV file, . or , (default whichever fits)")
	flags.IntVar(&f.headerLine, "header-line", 0, "`line` of a CSV file's header, from 1 (default the first that is as wide as the table)")
	flags.StringSliceVar(&f.columns, "columns", nil, "`names` of the columns of CSV files that have no header")
	flags.StringSliceVar(&f.missingWords, "missing-words", nil, "further `words` that stand for a missing value in a CSV file")
}

func (f *tableFlags) addLearningTo(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.BoolVar(&f.standardize, "standardize", false, "scale each column of numbers that feeds a float input to a mean of 0 and a deviation of 1")
	flags.StringSliceVar(&f.categories, "categories", nil, "`columns` of numbers that are to be categories, as those of text are")
	flags.BoolVar(&f.stream, "stream", false, "read tables as they are needed, in place of holding them in memory")
	flags.IntVar(&f.shuffleWindow, "shuffle-window", 0, "consecutive `rows` that --stream shuffles at a time (default 10000)")
}

func (f *tableFlags) rules() []rule {
	fill, err := strconv.ParseFloat(f.missing, 64)
	return []rule{
		{"missing", f.missing == "mean" || err == nil && isFinite(fill), "mean or a number"},
		{"hash", !slices.ContainsFunc(slices.Collect(maps.Values(f.hash)), func(rows int) bool { return rows < 2 }), "COLUMN=ROWS, with 2 or more rows"},
		{"list-separator", f.listSeparator != "", "some text, such as |"},
		{"separator", f.separatorRune() != utf8.RuneError, "one character, or tab"},
		{"decimal-mark", f.decimalMark == "." || f.decimalMark == ",", ". or ,"},
		{"header-line", f.headerLine >= 1, "1 or more"},
	}
}

func (f *tableFlags) separatorRune() rune {
	if f.separator == "tab" || f.separator == `\t` {
		return '\t'
	}
	if r, size := utf8.DecodeRuneInString(f.separator); size == len(f.separator) {
		return r
	}
	return utf8.RuneError
}

// choices returns those of the flags that a saved encoder takes the place of. Checkpoints hold the text.
func (f *tableFlags) choices() string {
	var hashed, given []string
	for column, rows := range f.hash {
		hashed = append(hashed, fmt.Sprintf("%s=%d", column, rows))
	}
	for _, flag := range [][2]string{
		{"ignore", sortedList(f.ignore)}, {"categories", sortedList(f.categories)}, {"hash", sortedList(hashed)},
		{"missing", f.missing}, {"list-separator", f.listSeparator},
	} {
		if flag[1] != "" {
			given = append(given, "--"+flag[0], flag[1])
		}
	}
	if f.standardize {
		given = append(given, "--standardize")
	}
	return strings.Join(given, " ")
}

func (f *tableFlags) openTable(path string, format format) (*tabular.Files, error) {
	if format == parquetFormat {
		return parquet.Open([]string{path})
	}
	var options []tabular.Option
	if f.separator != "" {
		options = append(options, tabular.WithSeparator(f.separatorRune()))
	}
	if f.decimalMark != "" {
		options = append(options, tabular.WithDecimalMark(rune(f.decimalMark[0])))
	}
	if f.headerLine > 0 {
		options = append(options, tabular.WithHeaderLine(f.headerLine))
	}
	if f.columns != nil {
		options = append(options, tabular.WithColumnNames(f.columns...))
	}
	if f.missingWords != nil {
		options = append(options, tabular.WithMissing(f.missingWords...))
	}
	return tabular.OpenCSV([]string{path}, options...)
}
