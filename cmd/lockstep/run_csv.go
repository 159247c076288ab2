package main

import (
	"encoding/csv"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/lockstep/lockstep/onnx"
	"github.com/lockstep/lockstep/tensor"
)

// A legend has the names that go with a model's outputs, as far as they are known.
type legend struct {
	files   []string // one for each example
	classes []string // one for each label
}

// A columnGroup is some neighbouring columns of a CSV file.
type columnGroup struct {
	names []string
	cell  func(row, column int) string
}

// writeCSV writes a row for each example: its file, its class, and the elements of each output.
func (l legend) writeCSV(w io.Writer, values []onnx.Value, outputs []*tensor.Tensor, rows int) error {
	var groups []columnGroup
	for i, y := range outputs {
		if shape := y.Shape(); len(shape) == 0 || shape[0] != rows {
			return fmt.Errorf("output %q has the shape %v, and not a row for each of the %d examples; give --out a .safetensors file", values[i].Name, shape, rows)
		}
		groups = append(groups, outputColumns(values[i].Name, y))
	}
	if len(outputs) > 0 {
		groups = slices.Insert(groups, 0, l.classColumn(outputs[0]))
	}
	if l.files != nil {
		groups = slices.Insert(groups, 0, columnGroup{[]string{"file"}, func(row, _ int) string { return textCell(l.files[row]) }})
	}
	file := csv.NewWriter(w)
	var record []string
	for _, group := range groups {
		record = append(record, group.names...)
	}
	_ = file.Write(record) // Error reports it
	for row := range rows {
		record = record[:0]
		for _, group := range groups {
			for column := range group.names {
				record = append(record, group.cell(row, column))
			}
		}
		_ = file.Write(record)
	}
	file.Flush()
	return file.Error()
}

func outputColumns(name string, y *tensor.Tensor) columnGroup {
	width := y.Shape()[1:].Len()
	names := make([]string, width)
	for i := range names {
		names[i] = textCell(name)
		if width > 1 {
			names[i] += fmt.Sprintf("[%d]", i)
		}
	}
	if exact, err := tensor.View[int64](y); err == nil { // which a float64 may not hold
		return columnGroup{names, func(row, column int) string { return strconv.FormatInt(exact[row*width+column], 10) }}
	}
	format, bits, values := byte('g'), 32, numbers(y)
	switch {
	case y.DType() == tensor.Float64:
		bits = 64
	case !y.DType().IsFloat():
		format, bits = 'f', 64
	}
	return columnGroup{names, func(row, column int) string { return strconv.FormatFloat(values[row*width+column], format, -1, bits) }}
}

// classColumn has no column unless the logits are one for each class, or one for two classes. Logits with a NaN have no class.
func (l legend) classColumn(logits *tensor.Tensor) columnGroup {
	width := logits.Shape()[1:].Len()
	isBinary := width == 1 && len(l.classes) == 2
	if len(l.classes) == 0 || width < len(l.classes) && !isBinary {
		return columnGroup{}
	}
	values := numbers(logits)
	return columnGroup{[]string{"class"}, func(row, _ int) string {
		scores := values[row*width:][:width]
		if isBinary {
			scores = []float64{0, scores[0]}
		}
		best := slices.Index(scores, slices.Max(scores))
		if best < 0 || best >= len(l.classes) {
			return ""
		}
		return textCell(l.classes[best])
	}}
}

// textCell keeps a spreadsheet from taking text for a formula.
func textCell(text string) string {
	_, err := strconv.ParseFloat(text, 64)
	if err != nil && strings.IndexAny(text, "=+-@\t\r") == 0 {
		return "'" + text
	}
	return text
}
