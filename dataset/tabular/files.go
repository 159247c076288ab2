// Package tabular turns the columns of CSV, TSV and Parquet files into tensors.
//
// [OpenCSV] and parquet.Open give [Files]. Each [Field] chooses columns and their encoding, and becomes one field of the
// batches. [Learn] finds the vocabularies and scales that the fields need, and returns an [Encoder], which reads files whole or
// as a stream, and is saved with the model as JSON. [Load] learns and reads in one pass.
package tabular

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/dataset/internal/table"
	"github.com/lockstep/lockstep/internal/invalid"
)

// Files are the files of one table, whose headers have been read. They hold nothing open, and are safe for concurrent use.
type Files table.Set

func (f *Files) list() []table.Member { return (*table.Set)(f).Files() }

var errNoFiles = invalid.Argument("a table needs files from tabular.OpenCSV or parquet.Open")

// A Kind is what a column holds.
type Kind uint8

// The kinds of columns.
const (
	Integer     = Kind(table.Integers) // also true and false
	Float       = Kind(table.Floats)
	Text        = Kind(table.Texts)
	Unsupported = Kind(table.Unsupported) // no field can use it
)

// A Column is one of a table's. In CSV files, its kind is that of most of its values in the first 1,000 rows.
type Column struct {
	Name string
	Kind Kind
	List bool // each cell is a list of that kind: a Parquet list, or text in brackets
}

// Columns returns the columns of the first file, except for an index that pandas has added.
func (f *Files) Columns() []Column {
	files := f.list()
	if len(files) == 0 {
		return nil
	}
	var columns []Column
	for _, c := range files[0].Columns() {
		columns = append(columns, f.describe(c))
	}
	return columns
}

// Column returns the column that a field means by a name. That is the one with just this name, or else the only one that differs
// from it in case or in the spaces around it.
func (f *Files) Column(name string) (Column, error) {
	files := f.list()
	if len(files) == 0 {
		return Column{}, errNoFiles
	}
	index, err := find(files[0], name)
	if err != nil {
		return Column{}, err
	}
	return f.describe(files[0].Columns()[index]), nil
}

// describe gives a column of the first file the kind that it has in all.
func (f *Files) describe(c table.Column) Column {
	for _, file := range f.list()[1:] {
		index, err := find(file, c.Name)
		if err == nil { // or else reading the file gives the error
			other := file.Columns()[index]
			c.Kind, c.List = max(c.Kind, other.Kind), c.List || other.List
		}
	}
	if c.Kind == table.Empty {
		c.Kind = table.Floats
	}
	return Column{c.Name, Kind(c.Kind), c.List}
}

func find(file table.Member, name string) (int, error) {
	columns, alike := file.Columns(), file.Alike(name)
	same := slices.DeleteFunc(file.Alike(name), func(i int) bool { return columns[i].Name != name })
	if len(same) > 0 {
		alike = same
	}
	if len(alike) == 1 {
		return alike[0], nil
	}
	if len(alike) > 1 {
		return 0, invalid.Argument("%s has both %q and %q, so the column %q could be either; spell it as the file does, or rename one",
			table.Name(file), columns[alike[0]].Name, columns[alike[1]].Name, name)
	}
	const shown = 30
	var names []string
	for _, c := range columns[:min(len(columns), shown)] {
		names = append(names, fmt.Sprintf("%.60q", c.Name))
	}
	if len(columns) > shown {
		names = append(names, fmt.Sprintf("and %d more", len(columns)-shown))
	}
	return 0, invalid.Argument("%s has no column %q; choose from %s", table.Name(file), name, strings.Join(names, ", "))
}

// Divide returns the files of one of so many processes, counted from 0, for dataset.WithLocalData. They are dealt out in turn.
// Learn from all the files first, so that the processes have the same encoder. The job resumes only with as many processes.
func (f *Files) Divide(process, processes int) (*Files, error) {
	files := f.list()
	switch {
	case process < 0 || process >= processes:
		return nil, invalid.Argument("there is no process %d of %d; count them from 0", process, processes)
	case len(files) < processes:
		return nil, invalid.Argument("%d files are too few for %d processes; split the data further, or use dataset.WithPartition", len(files), processes)
	}
	var own []table.File
	for i := process; i < len(files); i += processes {
		own = append(own, files[i].File)
	}
	return (*Files)(table.NewSet(own)), nil
}
