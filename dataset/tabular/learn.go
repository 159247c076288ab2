package tabular

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/lockstep/lockstep/dataset/internal/table"
	"github.com/lockstep/lockstep/internal/invalid"
)

// Learn returns an encoder for the fields, with the vocabularies, means and deviations of the files. It reads them once, and
// not at all if there is nothing to learn. The result depends only on the rows and their order.
func Learn(ctx context.Context, files *Files, fields ...Field) (*Encoder, error) {
	e, err := newEncoder(files, fields)
	if err != nil {
		return nil, err
	}
	r, err := e.newReader(ctx, files, true)
	if err != nil {
		return nil, err
	}
	if r.learning() {
		err = r.scanner.each(ctx, func(cells []table.Cell) error {
			if !r.learning() {
				return errEnough
			}
			r.reset()
			return r.add(cells)
		})
	}
	if err == nil {
		err = r.conclude()
	}
	if err != nil {
		return nil, err
	}
	return e, nil
}

// Load returns what [Learn] and then [Encoder.Read] would, but reads the files only once.
func Load(ctx context.Context, files *Files, fields ...Field) (*Encoder, []any, error) {
	e, err := newEncoder(files, fields)
	if err != nil {
		return nil, nil, err
	}
	tensors, err := e.readAll(ctx, files, true)
	if err != nil {
		return nil, nil, err
	}
	return e, tensors, nil
}

// newEncoder returns an encoder that has learned only which columns hold lists.
func newEncoder(files *Files, fields []Field) (*Encoder, error) {
	e := &Encoder{}
	for _, f := range fields {
		f.parts = slices.Clone(f.parts)
		for i := range f.parts {
			column, err := files.Column(f.parts[i].Column)
			if err != nil {
				return nil, err
			}
			f.parts[i].List = f.parts[i].List || column.List
		}
		e.fields = append(e.fields, f)
	}
	return e, nil
}

// learning reports whether another row could change the encoder.
func (r *reader) learning() bool {
	return slices.ContainsFunc(r.columns, func(c *column) bool {
		return c.hasVocabulary() || c.hasMoments() || c.Encoding == numbers && c.List && c.Length == 0
	})
}

// conclude puts what the columns have seen into the encoder.
func (r *reader) conclude() error {
	for _, c := range r.columns {
		if c.hasVocabulary() {
			c.Vocabulary = c.counter.vocabulary(c.minCount, c.maxValues)
		}
		if !c.hasMoments() {
			continue
		}
		if len(c.moments) == 0 || slices.ContainsFunc(c.moments, func(m moments) bool { return m.count == 0 }) {
			return invalid.Argument("column %q has no numbers to take the mean of; leave it out", c.Column)
		}
		for _, m := range c.moments {
			mean, deviation := m.result()
			c.Mean, c.Deviation = append(c.Mean, mean), append(c.Deviation, cmp.Or(deviation, 1))
		}
	}
	return r.encoder.prepare()
}

// moments sum the distances of numbers from a center, and their squares. The center moves to the mean whenever the count has
// doubled, so the variance stays accurate where the mean is far larger than the deviation, with no division for each number.
// Products are converted before they are added, so that no architecture fuses them.
type moments struct {
	count                int
	center, sum, squares float64
}

func (m *moments) add(x float64) {
	if m.count == 0 {
		m.center = x
	}
	distance := x - m.center
	m.count++
	m.sum += distance
	m.squares += float64(distance * distance)
	if m.count&(m.count-1) == 0 {
		m.recenter()
	}
}

func (m *moments) recenter() {
	mean := m.center + m.sum/float64(m.count)
	step := mean - m.center
	rest := m.sum - float64(float64(m.count)*step)
	m.squares -= float64(step * (m.sum + rest))
	m.center, m.sum = mean, rest
}

func (m moments) result() (mean, deviation float64) {
	offset := m.sum / float64(m.count)
	variance := m.squares/float64(m.count) - float64(offset*offset)
	return m.center + offset, math.Sqrt(max(variance, 0))
}

// A counter counts a column's values, and numbers them from 1 as they first come.
type counter struct {
	numbers map[string]int64
	seen    []counted
	ids     []int64 // by number, once the vocabulary is known
}

type counted struct {
	value string
	count int
}

var errNotUTF8 = errors.New("is not UTF-8; save the file in that encoding")

func (c *counter) add(value string) (int64, error) {
	number, known := c.numbers[value]
	if !known {
		if !utf8.ValidString(value) {
			return 0, errNotUTF8
		}
		value = strings.Clone(value) // or it would keep a block of the file alive
		c.seen = append(c.seen, counted{value: value})
		number = int64(len(c.seen))
		c.numbers[value] = number
	}
	c.seen[number-1].count++
	return number, nil
}

// vocabulary returns the values that are kept, sorted as integers if all are, and otherwise by their bytes.
func (c *counter) vocabulary(minCount, maxValues int) []string {
	kept := slices.DeleteFunc(slices.Clone(c.seen), func(v counted) bool { return v.count < minCount })
	if maxValues > 0 && len(kept) > maxValues {
		slices.SortFunc(kept, func(a, b counted) int { return cmp.Or(b.count-a.count, strings.Compare(a.value, b.value)) })
		kept = kept[:maxValues]
	}
	var values []string
	for _, v := range kept {
		values = append(values, v.value)
	}
	slices.Sort(values)
	integers := map[string]int64{}
	for _, value := range values {
		n, err := strconv.ParseInt(value, 10, 64)
		if err != nil {
			return values
		}
		integers[value] = n
	}
	slices.SortStableFunc(values, func(a, b string) int { return cmp.Compare(integers[a], integers[b]) })
	return values
}

// renumber replaces the counter's numbers in a column's values with the ids of the vocabulary.
func (c *column) renumber() {
	if len(c.counter.seen) == 0 {
		return
	}
	if c.counter.ids == nil {
		c.counter.ids = make([]int64, 1+len(c.counter.seen))
		for i, v := range c.counter.seen {
			c.counter.ids[1+i] = c.index[v.value]
		}
	}
	for i, number := range c.words {
		c.words[i] = c.counter.ids[number]
	}
}
