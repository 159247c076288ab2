package table

import (
	"cmp"
	"errors"
	"math"
	"strconv"
	"strings"
)

// A Type is what a cell holds.
type Type uint8

// The types. Bool, Int and Uint are in a cell's Bits, as are the bits of a float64 for Float32 and Float64.
const (
	Null Type = iota
	Text
	Bool
	Int
	Uint // above the range of Int
	Float32
	Float64
	List
)

// A Cell is one value.
type Cell struct {
	Type     Type
	Notation Notation // of a Text that is a number
	Bits     uint64
	Text     string
	List     []Cell
}

// ErrMissing is the error for a cell that has no value. The other errors of this file also complete a sentence that begins with the cell.
var ErrMissing = errors.New("is missing")

var (
	errNotNumber  = errors.New("is not a number; correct it, delete the row if it is a total or a note, or read the column as categories")
	errNotInteger = errors.New("is not a whole number; correct it, or read the column as floats")
	errList       = errors.New("is a list, where one value is expected; give the column one type in all files")
	// ErrRange is the error for a number that its type cannot hold.
	ErrRange = errors.New("is out of range for the field's type; correct it, or choose a wider type")
)

// Float returns the float64 that is nearest to the cell's number.
func (c *Cell) Float() (float64, error) {
	switch c.Type {
	case Text:
		return c.Notation.float(c.Text)
	case Bool, Int:
		return float64(int64(c.Bits)), nil
	case Uint:
		return float64(c.Bits), nil
	case List:
		return 0, errList
	}
	x := math.Float64frombits(c.Bits)
	if c.Type == Null || math.IsNaN(x) {
		return 0, ErrMissing
	}
	return x, nil
}

// Integer returns the cell's whole number exactly. If it is above the range of int64, it is wrapped, and large is true.
func (c *Cell) Integer() (n int64, large bool, err error) {
	switch c.Type {
	case Bool, Int, Uint:
		return int64(c.Bits), c.Type == Uint, nil
	case Text:
		return c.Notation.integer(c.Text)
	}
	x, err := c.Float()
	if err != nil {
		return 0, false, err
	}
	return whole(x)
}

func whole(x float64) (n int64, large bool, err error) {
	switch {
	case x != math.Trunc(x):
		return 0, false, errNotInteger
	case math.Abs(x) >= 1<<53:
		return 0, false, errors.New("is a float too large to have kept all its digits; save the column as integers")
	}
	return int64(x), false, nil
}

// Key returns the cell as the name of a category, which is empty if it is missing. A value has one name in all formats:
// 42, "42" and "42.0" are all "42", and true and "TRUE" are "true".
func (c *Cell) Key() (string, error) {
	switch c.Type {
	case Text:
		return c.Notation.key(c.Text), nil
	case List:
		return "", errList
	case Float32, Float64:
		if math.IsNaN(math.Float64frombits(c.Bits)) {
			return "", nil
		}
	}
	return c.String(), nil
}

// String returns the cell as it would be written.
func (c *Cell) String() string {
	switch c.Type {
	case Bool:
		return strconv.FormatBool(c.Bits != 0)
	case Int:
		return strconv.FormatInt(int64(c.Bits), 10)
	case Uint:
		return strconv.FormatUint(c.Bits, 10)
	case Float32:
		return strconv.FormatFloat(math.Float64frombits(c.Bits), 'f', -1, 32)
	case Float64:
		return strconv.FormatFloat(math.Float64frombits(c.Bits), 'f', -1, 64)
	case List:
		elements := make([]string, len(c.List))
		for i := range c.List {
			elements[i] = c.List[i].String()
		}
		return "[" + strings.Join(elements, ", ") + "]"
	}
	return c.Text
}

// Bracketed reports whether text is written as a list is in Python or JSON.
func Bracketed(text string) bool { return strings.HasPrefix(text, "[") && strings.HasSuffix(text, "]") }

// Elements appends the cell's list to elements. Text is split at the separator. Without one, it must be in brackets, and is
// split at commas, or as NumPy writes it, at the spaces between numbers and quoted words.
func (c *Cell) Elements(elements []Cell, separator string) ([]Cell, error) {
	switch {
	case c.Type == List:
		return append(elements, c.List...), nil
	case c.Type == Null || c.Type == Text && c.Text == "":
		return elements, nil
	case c.Type != Text:
		return append(elements, *c), nil
	}
	text, notation := c.Text, c.Notation
	bracketed := Bracketed(text)
	if bracketed {
		text, notation = text[1:len(text)-1], Point
	}
	if separator == "" && !bracketed {
		return nil, errors.New("is not a list in brackets; say what separates its elements")
	}
	if separator == "" && strings.Contains(text, ",") && !strings.ContainsAny(text, `'"`) {
		separator = ","
	}
	text = strings.TrimSpace(text)
	for rest := text; rest != ""; {
		element, after, err := cutElement(rest, separator, bracketed)
		if err != nil {
			return nil, err
		}
		element.Notation = notation
		if separator == "" && element.Text != text && rest[0] > '9' && element.isWord() {
			return nil, errors.New("has words without quotes, which could be one element or several; say what separates its elements")
		}
		elements, rest = append(elements, element), after
	}
	return elements, nil
}

func (c *Cell) isWord() bool {
	_, err := c.Float()
	return errors.Is(err, errNotNumber)
}

// cutElement returns the first element of a list's text, and the rest.
func cutElement(text, separator string, bracketed bool) (element Cell, rest string, err error) {
	if bracketed && (text[0] == '"' || text[0] == '\'') {
		value, rest, closed := strings.Cut(text[1:], text[:1])
		if !closed || strings.Contains(value, `\`) {
			return Cell{}, "", errors.New("has an element with an unclosed quote or an escape; write the elements plainly, with a separator")
		}
		rest = strings.TrimPrefix(strings.TrimSpace(rest), cmp.Or(separator, ","))
		return Cell{Type: Text, Text: value}, strings.TrimSpace(rest), nil
	}
	if separator == "" {
		end := strings.IndexAny(text, ", \n")
		if end >= 0 {
			rest = strings.TrimPrefix(strings.TrimSpace(text[end:]), ",")
			text = text[:end]
		}
	} else {
		text, rest, _ = strings.Cut(text, separator)
	}
	text, rest = strings.TrimSpace(text), strings.TrimSpace(rest)
	if bracketed && (text == "None" || text == "null") {
		return Cell{}, rest, nil
	}
	return Cell{Type: Text, Text: text}, rest, nil
}
