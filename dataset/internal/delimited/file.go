// Package delimited reads CSV and TSV files as people save them.
package delimited

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/dataset/internal/table"
	"github.com/lockstep/lockstep/internal/invalid"
)

// Settings are what the user has decided. A zero value leaves it to the file.
type Settings struct {
	Separator   rune
	DecimalMark rune
	HeaderLine  int
	Names       []string // of the columns of files that have no header
	Missing     []string
}

// A file is a table.File.
type file struct {
	source    table.Source
	missing   []string
	separator byte
	header    []string       // up to the last name
	first     table.Position // of the rows
	totals    bool           // rows that look like totals are among the data

	// These have an element for each column that has a name.
	columns   []table.Column
	places    []int // in a record
	notations []table.Notation
}

func (f *file) Source() table.Source    { return f.source }
func (f *file) Columns() []table.Column { return f.columns }

func (f *file) Open(columns []int, from table.Position) (table.Rows, error) {
	if from.Offset == 0 {
		from = f.first
	}
	handle, text, err := openText(f.source, from.Offset)
	if err != nil {
		return nil, err
	}
	r := &rows{file: f, handle: handle, records: newRecords(text, f.separator, from)}
	r.records.oneColumn = len(f.header) == 1
	for _, column := range columns {
		r.chosen = append(r.chosen, f.places[column])
		r.cells = append(r.cells, table.Cell{Type: table.Text, Notation: f.notations[column]})
	}
	return r, nil
}

type rows struct {
	file    *file
	handle  *os.File
	records *records
	chosen  []int // places in a record
	cells   []table.Cell
	opening string // the first cell of the last row
	line    int64  // of that row
}

func (r *rows) Next() ([]table.Cell, error) {
	f := r.file
	record, err := r.records.next()
	for err == nil && f.repeatsHeader(record) {
		record, err = r.records.next()
	}
	switch {
	case err == nil && len(record) == len(f.header):
	case errors.Is(err, io.EOF) && isTotal(r.opening) && !f.totals:
		return nil, invalid.Argument("%s, line %d: the last row begins with %q, so it seems to be a total; delete it, or if it is data, move it up",
			table.Name(f), r.line, r.opening)
	case errors.Is(err, io.EOF):
		return nil, io.EOF
	case err != nil:
		return nil, f.explain(r.records, len(record), err)
	case len(record) < len(f.header):
		return nil, invalid.Argument("%s, line %d, column %q: the row ends after %.40q, with %d of %d cells; complete it, or delete it if it is a note",
			table.Name(f), r.records.line(0), f.header[len(record)], record[len(record)-1], len(record), len(f.header))
	case len(filled(record)) > len(f.header):
		return nil, invalid.Argument("%s, line %d: the row has %d cells for %d columns, and ends with %.40q; put quotes around a cell that has %q in it",
			table.Name(f), r.records.line(0), len(filled(record)), len(f.header), record[len(filled(record))-1], f.separator)
	}
	r.opening, r.line = record[0], r.records.first
	for i, place := range r.chosen {
		r.cells[i].Text = record[place]
		if f.missing != nil && slices.Contains(f.missing, record[place]) {
			r.cells[i].Text = ""
		}
	}
	return r.cells, nil
}

func (r *rows) Position() table.Position { return r.records.after }
func (r *rows) Close() error             { return r.handle.Close() }

func (r *rows) Where(column int) string {
	return fmt.Sprintf("line %d", r.records.line(r.chosen[column]))
}

// repeatsHeader finds the headers that remain where files have been joined.
func (f *file) repeatsHeader(record []string) bool {
	return len(f.header) > 1 && record[0] == f.header[0] && slices.Equal(filled(record), f.header)
}

func isTotal(cell string) bool {
	return slices.Contains([]string{"total", "totals", "grand total", "sum"}, strings.ToLower(strings.TrimSuffix(cell, ":")))
}

// explain says why a record could not be read beyond so many cells.
func (f *file) explain(r *records, cells int, err error) error {
	if !errors.As(err, new(syntaxError)) {
		return damaged(f.source, err)
	}
	column := fmt.Sprintf("column %d", cells+1)
	if cells < len(f.header) {
		column = fmt.Sprintf("column %q", f.header[cells])
	}
	return invalid.Argument("%s, line %d, %s: %w; put quotes around the whole cell, and double those within it", table.Name(f), r.line(cells), column, err)
}
