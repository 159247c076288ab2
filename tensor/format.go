package tensor

import (
	"fmt"
	"strings"
)

// printedItems bounds the elements, and the empty rows, that String shows.
const printedItems = 24

// String formats the elements on one line, as [[1, 2], [3, 4]]. A long value is cut, and "..." marks the place.
func (t *Tensor) String() string {
	if t.DType() == 0 {
		return "<invalid tensor>"
	}
	p := printer{element: elementFormats[t.dtype](t)}
	p.print(t.shape)
	return p.text.String()
}

var elementFormats = [...]func(*Tensor) func(int) string{
	Bool: format[bool], Int8: format[int8], Int16: format[int16], Int32: format[int32], Int64: format[int64],
	Uint8: format[uint8], Uint16: format[uint16], Uint32: format[uint32], Uint64: format[uint64],
	Float16: format[F16], BFloat16: format[BF16], Float32: format[float32], Float64: format[float64],
}

func format[T Element](t *Tensor) func(int) string {
	values, _ := View[T](t) // elementFormats pairs each type with its T
	return func(i int) string { return fmt.Sprint(values[i]) }
}

type printer struct {
	text    strings.Builder
	element func(int) string
	items   int
}

func (p *printer) print(shape Shape) {
	if len(shape) == 0 {
		p.text.WriteString(p.element(p.items))
		p.items++
		return
	}
	p.text.WriteByte('[')
	if shape[0] == 0 {
		p.items++
	}
	for i := range shape[0] {
		if i > 0 {
			p.text.WriteString(", ")
		}
		if p.items >= printedItems {
			p.text.WriteString("...")
			break
		}
		p.print(shape[1:])
	}
	p.text.WriteByte(']')
}
