package delimited

import (
	"cmp"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/dataset/internal/table"
)

// A tally counts what a column of the sample holds.
type tally struct {
	cells, lists              int
	values, numbers, integers int  // in cells and in lists
	mark                      byte // the first decimal mark that a cell has shown
}

// survey finds each column's kind and notation. A column that does not show its decimal mark has that of the others, if they agree.
func (f *file) survey(sample []row, stated byte) {
	tallies := make([]tally, len(f.columns))
	for n, r := range sample {
		f.totals = f.totals || isTotal(r.cells[0]) && n < len(sample)-1
		for i, place := range f.places {
			if place < len(r.cells) && !table.IsMissing(r.cells[place]) && !slices.Contains(f.missing, r.cells[place]) {
				tallies[i].add(r.cells[place])
			}
		}
	}
	shown := map[byte]bool{}
	for i, t := range tallies {
		f.columns[i].Kind, f.columns[i].List = t.kind(), 2*t.lists > t.cells
		if t.kind() != table.Texts {
			shown[t.mark] = true
		}
	}
	var usual byte
	switch {
	case !shown[','] && (shown['.'] || f.separator == ','):
		usual = '.'
	case shown[','] && !shown['.'] && f.separator != ',': // where "1,5" may be a list
		usual = ','
	}
	for _, t := range tallies {
		certain := cmp.Or(stated, t.mark)
		f.notations = append(f.notations, table.Notation{Mark: cmp.Or(certain, usual), Grouped: certain != 0})
	}
}

func (t *tally) add(text string) {
	t.cells++
	if !table.Bracketed(text) {
		mark := t.addValue(text)
		t.mark = cmp.Or(t.mark, mark)
		return
	}
	t.lists++
	cell := table.Cell{Type: table.Text, Text: text}
	elements, _ := cell.Elements(nil, "") // reading it gives the error
	for _, element := range elements {
		if !table.IsMissing(element.Text) {
			t.addValue(element.Text)
		}
	}
}

// addValue returns the decimal mark that the value shows. Amounts such as 5% count as numbers, so that they are refused
// and not taken for categories.
func (t *tally) addValue(text string) byte {
	t.values++
	mark, number := table.MarkOf(strings.Trim(text, "$€£¥% \u00a0"))
	if number || strings.EqualFold(text, "true") || strings.EqualFold(text, "false") {
		t.numbers++
		if !number || !strings.ContainsAny(text, ".,eE") {
			t.integers++
		}
	}
	return mark
}

// kind goes by the majority, so that a stray word among numbers is an error when it is read.
func (t *tally) kind() table.Kind {
	switch {
	case t.values == 0:
		return table.Empty
	case 2*t.numbers <= t.values:
		return table.Texts
	case t.integers == t.numbers:
		return table.Integers
	}
	return table.Floats
}
