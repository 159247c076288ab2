package tabular

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/lockstep/lockstep/dataset/internal/table"
	"github.com/lockstep/lockstep/internal/invalid"
)

// A scanner reads some columns of several files, one file after another.
type scanner struct {
	files  []table.Member
	chosen [][]int // for each file, the indices of the columns

	current int
	from    table.Position // where the current file is to be opened
	rows    table.Rows     // nil until it is
}

// newScanner finds the columns in every file, so that no mistake waits for the last one.
func newScanner(files *Files, names []string) (*scanner, error) {
	s := &scanner{files: files.list()}
	if len(s.files) == 0 {
		return nil, errNoFiles
	}
	for _, file := range s.files {
		var chosen []int
		for _, name := range names {
			index, err := find(file, name)
			if err != nil {
				return nil, err
			}
			if file.Columns()[index].Kind == table.Unsupported {
				return nil, invalid.Argument("%s, column %q: times, structs, maps and lists of lists cannot be read; leave the column out, or convert it to numbers or text",
					table.Name(file), name)
			}
			chosen = append(chosen, index)
		}
		s.chosen = append(s.chosen, chosen)
	}
	return s, nil
}

// next returns nil and io.EOF after the last row.
func (s *scanner) next() (cells []table.Cell, err error) {
	for s.current < len(s.files) {
		if s.rows == nil {
			s.rows, err = s.files[s.current].Open(s.chosen[s.current], s.from)
			if err != nil {
				return nil, err
			}
		}
		cells, err = s.rows.Next()
		if err != io.EOF { //nolint:errorlint // a wrapped one is a failure, as in package io
			return cells, err
		}
		s.close()
		s.current++
		s.from = table.Position{}
	}
	return nil, io.EOF
}

// errEnough ends a scan early.
var errEnough = errors.New("no more rows are needed")

// each visits the remaining rows, and closes the scanner.
func (s *scanner) each(ctx context.Context, visit func([]table.Cell) error) error {
	defer s.close()
	for ctx.Err() == nil {
		cells, err := s.next()
		if err == nil {
			err = visit(cells)
		}
		if err == io.EOF || err == errEnough { //nolint:errorlint // neither is ever wrapped
			return nil
		}
		if err != nil {
			return err
		}
	}
	return ctx.Err()
}

func (s *scanner) position() table.Position {
	if s.rows == nil {
		return s.from
	}
	return s.rows.Position()
}

// cellError says where a cell of the last row is. The cause completes a sentence that begins with the cell.
func (s *scanner) cellError(column int, cell *table.Cell, cause error) error {
	file := s.files[s.current]
	name := file.Columns()[s.chosen[s.current][column]].Name
	value := "the value"
	if cell.String() != "" {
		value = fmt.Sprintf("%.60q", cell.String())
	}
	return invalid.Argument("%s, %s, column %q: %s %w", table.Name(file), s.rows.Where(column), name, value, cause)
}

func (s *scanner) close() {
	if s.rows != nil {
		_ = s.rows.Close() // it was only read
	}
	s.rows = nil
}
