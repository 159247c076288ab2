// Package table is what the formats of tables have in common: files, their columns, and rows of cells.
package table

import (
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/plaintext"
)

// A Kind is what a column holds. The later of two kinds can stand for both.
type Kind uint8

// The kinds. Empty is that of a column in which no value has been seen.
const (
	Empty Kind = iota
	Integers
	Floats
	Texts
	Unsupported
)

// A Column is one of a file's.
type Column struct {
	Name string
	Kind Kind
	List bool // each cell is a list of that kind
}

// A File is a table whose header has been read. It holds nothing open, and is safe for concurrent use.
type File interface {
	Source() Source
	Columns() []Column
	// Open reads the columns with these indices, from a position that its rows have given, or from the zero one.
	Open(columns []int, from Position) (Rows, error)
}

// A Position is a place between two rows of a file. Only the file's format knows what the numbers count.
type Position struct{ Offset, Line int64 }

// Rows are the rows of a file.
type Rows interface {
	// Next returns a cell for each chosen column, or io.EOF. The slices last until the next call.
	Next() ([]Cell, error)
	// Position returns the place after the last row.
	Position() Position
	// Where says where the last row has one of the chosen columns, as in "line 7".
	Where(column int) string
	Close() error
}

// A Set is some files that make one table.
type Set struct{ files []Member }

// NewSet returns the set of the files, in their order.
func NewSet(files []File) *Set {
	s := &Set{}
	for _, file := range files {
		m := Member{file, map[string][]int{}}
		for i, c := range file.Columns() {
			m.indices[fold(c.Name)] = append(m.indices[fold(c.Name)], i)
		}
		s.files = append(s.files, m)
	}
	return s
}

// A Member is a file of a set.
type Member struct {
	File
	indices map[string][]int // of the columns, by their folded names
}

// Alike returns the indices of the columns that have a name, in any case and with any spaces around it.
func (m Member) Alike(name string) []int { return slices.Clone(m.indices[fold(name)]) }

func fold(name string) string { return strings.ToLower(strings.TrimSpace(name)) }

// Files returns the set's files, which must not be changed. A nil set has none.
func (s *Set) Files() []Member {
	if s == nil {
		return nil
	}
	return slices.Clip(s.files)
}

// Name returns a file's path as messages give it.
func Name(f File) string { return plaintext.Of(f.Source().Path) }
