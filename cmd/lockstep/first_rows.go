package main

import (
	"context"
	"fmt"
	"log/slog"
	"slices"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/dataset/tabular"
	"github.com/lockstep/lockstep/tensor"
)

// firstRows returns a batch of at most so many, which is empty if the table is.
func firstRows(ctx context.Context, encoder *tabular.Encoder, files *tabular.Files, rows int) (dataset.Batch, error) {
	stream, err := encoder.Stream(files, rows)
	if err != nil {
		return dataset.Batch{}, err
	}
	for batch, err := range stream.Epoch(ctx, dataset.Cursor{}) {
		return batch, err
	}
	return dataset.Batch{}, nil
}

// checkHasRows comes before any planning, since the columns of an empty table have no kinds, and would be blamed for not fitting.
// It leaves other faults for the reading to explain.
func checkHasRows(ctx context.Context, files *tabular.Files, path string) error {
	for _, column := range files.Columns() {
		field := tabular.Hashed(column.Name, 2)
		if column.Kind == tabular.Float {
			field = tabular.Number(column.Name)
		}
		encoder, err := tabular.Learn(ctx, files, field)
		if err != nil {
			continue
		}
		if batch, err := firstRows(ctx, encoder, files, 1); err == nil && batch.Len() == 0 {
			return fmt.Errorf("%q has no rows; give it some below its header", path)
		}
		break
	}
	return nil
}

// warnOfUnseenValues looks for a column whose categories are mostly not those of training, as when they are spelled otherwise.
// The encoder gives such values zeros, and no error.
func (e *encoding) warnOfUnseenValues(ctx context.Context, logger *slog.Logger, files *tabular.Files) {
	const sampleRows = 256
	batch, err := firstRows(ctx, e.encoder, files, sampleRows)
	if err != nil || batch.Len() == 0 { // which the reading explains
		return
	}
	for i, field := range e.fields[:len(e.forms)] {
		for _, column := range mostlyUnseen(field, batch.Fields[i]) {
			logger.WarnContext(ctx, "most of a column's first values are missing or were not in the training data; check their spelling and letter case",
				"column", column.Columns[0], "known", someOf(column.Names))
		}
	}
}

// mostlyUnseen returns the field's columns that have a vocabulary, and only zeros in more than half of the rows.
func mostlyUnseen(field tabular.FieldInfo, encoded *tensor.Tensor) (columns []tabular.FieldInfo) {
	values, rows := numbers(encoded), encoded.Shape()[0]
	rowWidth, start := len(values)/rows, 0
	for _, column := range partsOf(field) {
		width := widthOfField(column)
		if width < 0 {
			width = rowWidth
		}
		if len(column.Names) > 0 && 2*zeroRows(values[start:], rows, width, rowWidth) > rows {
			columns = append(columns, column)
		}
		start += width
	}
	return columns
}

// zeroRows counts the rows, which lie a stride apart, whose first so many values are all zero.
func zeroRows(values []float64, rows, width, stride int) (count int) {
	for row := range rows {
		if !slices.ContainsFunc(values[row*stride:][:width], func(x float64) bool { return x != 0 }) {
			count++
		}
	}
	return count
}

// partsOf returns a field's columns, each described as a field of its own.
func partsOf(field tabular.FieldInfo) []tabular.FieldInfo {
	if field.Parts == nil {
		return []tabular.FieldInfo{field}
	}
	return field.Parts
}
