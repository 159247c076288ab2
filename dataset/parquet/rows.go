package parquet

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/lockstep/lockstep/dataset/internal/table"
)

// rows hold one page of each chosen column. A position's offset counts rows.
type rows struct {
	file    *file
	handle  *os.File
	chosen  []int
	readers []*columnReader // nil for a column that a folder gives
	cells   []table.Cell
	codecs  codecs

	row, groupEnd int64 // the next row, and the one after the group that is being read
	groups        int   // that have been begun
}

func (f *file) Open(columns []int, from table.Position) (table.Rows, error) {
	handle, err := f.source.Open()
	if err != nil {
		return nil, err
	}
	r := &rows{file: f, handle: handle, chosen: columns, row: from.Offset}
	r.readers, r.cells = make([]*columnReader, len(columns)), make([]table.Cell, len(columns))
	for i, column := range columns {
		if column < len(f.leaves) {
			r.readers[i] = &columnReader{pages: pages{leaf: &f.leaves[column], file: handle, codecs: &r.codecs}}
		} else {
			r.cells[i] = f.keys[column-len(f.leaves)]
		}
	}
	return r, nil
}

func (r *rows) Next() ([]table.Cell, error) {
	if r.row >= r.file.rows {
		return nil, io.EOF
	}
	var skipped int64
	begins := r.row >= r.groupEnd
	for r.row >= r.groupEnd {
		skipped = r.row - r.groupEnd
		r.groupEnd += r.file.groups[r.groups].rows
		r.groups++
	}
	r.row++
	for i, c := range r.readers {
		if c == nil {
			continue
		}
		var err error
		if begins {
			err = c.begin(r.file.groups[r.groups-1].chunks[r.chosen[i]], r.file.source.Size, skipped)
		}
		if err == nil {
			err = c.read(&r.cells[i])
		}
		if err == nil && r.row == r.groupEnd && c.more() {
			err = errors.New("it has more values than rows")
		}
		if err != nil {
			return nil, r.file.explain(fmt.Errorf("row %d, column %q: %w", r.row, r.file.columns[r.chosen[i]].Name, err))
		}
	}
	return r.cells, nil
}

func (r *rows) Position() table.Position { return table.Position{Offset: r.row} }
func (r *rows) Where(int) string         { return fmt.Sprintf("row %d", r.row) }

func (r *rows) Close() error {
	r.codecs.close()
	return r.handle.Close()
}

// A columnReader puts a chunk's values together into cells. A slot is a value, a null or an empty list.
type columnReader struct {
	pages
	slot, value int // the next of the page's
	list        []table.Cell
}

// begin goes to a row of a chunk.
func (c *columnReader) begin(at chunk, fileSize, row int64) error {
	if at.start < 0 || at.size < 0 || at.size > fileSize-at.start {
		return errSize
	}
	c.rest, c.dictionary, c.slots, c.slot = at, values{}, 0, 0
	for row > 0 {
		if c.slot == c.slots {
			passed, err := c.turn(row)
			if err != nil {
				return err
			}
			c.slot, c.value, row = 0, 0, row-passed
			continue
		}
		if err := c.read(new(table.Cell)); err != nil {
			return err
		}
		row--
	}
	return nil
}

func (c *columnReader) more() bool { return c.slot < c.slots || c.rest.values > 0 }

// fill makes sure that the page has another slot.
func (c *columnReader) fill() error {
	for c.slot == c.slots {
		if _, err := c.turn(0); err != nil {
			return err
		}
		c.slot, c.value = 0, 0
	}
	return nil
}

func (c *columnReader) read(cell *table.Cell) error {
	if err := c.fill(); err != nil {
		return err
	}
	if c.element == 0 {
		*cell = c.take()
		return nil
	}
	if c.repetitions[c.slot] != 0 {
		return errors.New("a row begins within a list")
	}
	c.list = c.list[:0]
	for {
		listed := c.definitions[c.slot] >= c.element
		element := c.take()
		if listed {
			c.list = append(c.list, element)
		}
		if !c.more() {
			break
		}
		if err := c.fill(); err != nil { // a list may go on in the next page
			return err
		}
		if c.repetitions[c.slot] == 0 {
			break
		}
	}
	*cell = table.Cell{Type: table.List, List: c.list}
	return nil
}

// take returns the page's next slot.
func (c *columnReader) take() table.Cell {
	c.slot++
	if c.defined > 0 && c.definitions[c.slot-1] != c.defined {
		return table.Cell{}
	}
	from, index := &c.values, c.value
	c.value++
	if c.indexed {
		from, index = &c.dictionary, int(c.indices[index])
	}
	if len(from.bytes) > 0 {
		return c.cell(0, from.bytes[index])
	}
	return c.cell(from.bits[index], "")
}
