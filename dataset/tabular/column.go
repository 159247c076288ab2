package tabular

import (
	"errors"
	"fmt"
	"math"
	"unicode/utf8"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/dataset/internal/table"
	"github.com/lockstep/lockstep/tensor"
)

// A column holds a part's values for some rows, as far as they can be encoded before all has been learned.
type column struct {
	*part
	dtype       tensor.DType
	givesFloats bool    // its field's type is one of floats
	holdsFloats bool    // the words are the bits of floats, not ids or integers
	largest     float64 // finite numbers must be below it

	values
	longest  int          // of the lists so far
	elements []table.Cell // scratch

	learns  bool
	counter counter
	moments []moments
}

// values are those of some rows of a column.
type values struct {
	// A word is an id, an integer, or for numbers in a field of floats, the bits of a float64, which is NaN if it is missing.
	words []int64
	ends  []int // of each row's words, for lists
}

func newColumn(p *part, dtype tensor.DType, learns bool) *column {
	c := &column{part: p, dtype: dtype, givesFloats: dtype.IsFloat(), largest: overflow(dtype), learns: learns}
	c.holdsFloats = c.givesFloats && p.Encoding == numbers
	c.counter.numbers = map[string]int64{}
	if p.Standardize {
		c.largest = math.Inf(1)
	}
	return c
}

var (
	errMissingNumber = errors.New("is missing; fill it in, delete the row, or let the field fill it, with Fill or FillMean")
	errMissingClass  = errors.New("is missing, and every row needs its class; fill it in, or delete the row")
	errUnseenClass   = errors.New("is not one of the classes that were learned; correct it, or learn from data that has it")
	errInfinite      = errors.New("is infinite, so it has no place in a mean or a scale; correct it, or delete the row")
)

// add takes the next row's cell. Its error completes a sentence that begins with the cell.
func (c *column) add(cell *table.Cell) (err error) {
	if !c.List {
		return c.addValue(cell, 0)
	}
	c.elements, err = cell.Elements(c.elements[:0], c.Separator)
	if err != nil {
		return err
	}
	if c.Encoding == numbers {
		if c.Length == 0 {
			c.Length = len(c.elements)
		}
		if c.Length == 0 {
			return errors.New("is missing, so the length of the lists is unknown; state it with Length")
		}
		if len(c.elements) == 0 {
			c.elements = append(c.elements, make([]table.Cell, c.Length)...)
		}
		if len(c.elements) != c.Length {
			return fmt.Errorf("has %d numbers, not %d; give all lists one length, or read them as ids", len(c.elements), c.Length)
		}
	}
	if c.Length > 0 && len(c.elements) > c.Length {
		return fmt.Errorf("has %d ids, and the length is %d; raise that, or shorten the list", len(c.elements), c.Length)
	}
	for place := range c.elements {
		if err := c.addValue(&c.elements[place], place); err != nil {
			return fmt.Errorf("has an element that %w", err)
		}
	}
	c.ends, c.longest = append(c.ends, len(c.words)), max(c.longest, len(c.elements))
	return nil
}

func (c *column) addValue(cell *table.Cell, place int) (err error) {
	var word int64
	switch {
	case c.holdsFloats:
		word, err = c.float(cell, place)
	case c.Encoding == numbers:
		word, err = c.integer(cell)
	case c.Encoding == ids:
		word, err = c.id(cell)
	default:
		word, err = c.category(cell)
	}
	c.words = append(c.words, word)
	return err
}

func (c *column) float(cell *table.Cell, place int) (int64, error) {
	observes := c.learns && c.hasMoments()
	if observes && place == len(c.moments) {
		c.moments = append(c.moments, moments{})
	}
	x, err := cell.Float()
	switch {
	case err == nil:
	case !errors.Is(err, table.ErrMissing):
		return 0, err
	case c.Fill == nil && !c.FillMean:
		return 0, errMissingNumber
	default:
		return int64(math.Float64bits(math.NaN())), nil
	}
	if math.Abs(x) >= c.largest {
		if !math.IsInf(x, 0) {
			return 0, table.ErrRange
		}
		if c.hasMoments() {
			return 0, errInfinite
		}
	}
	if observes {
		c.moments[place].add(x)
	} else if c.Standardize && !holds(c.dtype, c.scaled(x, place)) {
		return 0, table.ErrRange
	}
	return int64(math.Float64bits(x)), nil
}

func (c *column) integer(cell *table.Cell) (int64, error) {
	n, large, err := cell.Integer()
	switch {
	case errors.Is(err, table.ErrMissing) && c.Fill != nil:
		return int64(*c.Fill), nil
	case errors.Is(err, table.ErrMissing):
		return 0, errMissingNumber
	case err != nil || large && c.dtype == tensor.Uint64:
		return n, err
	case large || n < smallestInteger(c.dtype) || n > largestInteger(c.dtype):
		return 0, table.ErrRange
	}
	return n, nil
}

func (c *column) id(cell *table.Cell) (int64, error) {
	n, _, err := cell.Integer()
	if errors.Is(err, table.ErrMissing) {
		return 0, nil
	}
	last := largestInteger(c.dtype)
	if c.Count > 0 {
		last = int64(c.Count - 1)
	}
	if err == nil && (n < 0 || n > last) {
		err = fmt.Errorf("is not an id from 0 to %d; correct it, raise the count, or hash the column", last)
	}
	return n, err
}

func (c *column) category(cell *table.Cell) (int64, error) {
	key, err := cell.Key()
	switch {
	case err != nil:
		return 0, err
	case key == "" && c.Encoding == classes:
		return 0, errMissingClass
	case key == "":
		return 0, nil
	case c.learns && c.Encoding != hashed:
		return c.counter.add(key)
	}
	id, known := c.index[key]
	switch {
	case known:
		return id, nil
	case !utf8.ValidString(key):
		return 0, errNotUTF8
	case c.Encoding == hashed:
		rows, err := dataset.HashIDs([]string{key}, c.Count)
		if err != nil {
			return 0, err
		}
		return rows[0], nil
	case c.Encoding == classes:
		return 0, errUnseenClass
	}
	return 0, nil
}

// list returns the words of one row.
func (c *column) list(row int) []int64 {
	if row == 0 {
		return c.words[:c.ends[0]]
	}
	return c.words[c.ends[row-1]:c.ends[row]]
}

// encode writes the elements of some rows over zeros, each row a width after the last. They are the bits of float64s in a field of
// floats, and otherwise integers.
func (c *column) encode(out []int64, width, first, rows int) {
	if c.List {
		for row := range rows {
			for place, word := range c.list(first + row) {
				c.put(out[row*width:], word, place)
			}
		}
		return
	}
	for row, word := range c.words[first : first+rows] {
		c.put(out[row*width:], word, 0)
	}
}

// put writes the word that has a place in its list into a row.
func (c *column) put(row []int64, word int64, place int) {
	switch {
	case c.holdsFloats:
		row[place] = int64(math.Float64bits(c.scaled(math.Float64frombits(uint64(word)), place)))
	case c.Encoding != oneHot:
		row[place] = c.element(word)
	case word > 0:
		row[word-1] = c.element(1)
	}
}

func (c *column) element(n int64) int64 {
	if c.givesFloats {
		return int64(math.Float64bits(float64(n)))
	}
	return n
}
