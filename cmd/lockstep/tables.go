package main

import (
	"context"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/dataset/tabular"
	"github.com/lockstep/lockstep/tensor"
)

func (t *trainer) tableExamples(ctx context.Context, data dataSet) (e examples, err error) {
	columns := data.table.Columns()
	hasLists := t.listSeparator != "" || slices.ContainsFunc(columns, func(c tabular.Column) bool { return c.List })
	if !isONNX(t.model) && t.metadata[encoderKey] == "" && !hasLists && len(columns) < imageSide*imageSide {
		return e, fmt.Errorf("the built-in model %s takes the %d pixels of an image; for other tables, give --model an ONNX file", t.model, imageSide*imageSide)
	}
	if err := checkHasRows(ctx, data.table, data.path); err != nil {
		return e, err
	}
	var loaded []any
	if t.encoding == nil {
		t.encoding, loaded, err = t.encodingFor(ctx, data)
	}
	if err != nil {
		return e, err
	}
	if t.inheritsEncoder || !data.isTraining() {
		t.encoding.warnOfUnseenValues(ctx, t.logger, data.table)
	}
	if t.stream {
		e, err = t.readAsStream(ctx, data.table)
	} else {
		e, err = t.readWhole(ctx, data.table, loaded)
	}
	labels := t.encoding.labels()
	e.labels.source, e.labels.names, e.labels.isColumn = fmt.Sprintf("column %q of %q", labels.Columns[0], data.path), labels.Names, true
	return e, err
}

// labelColumn is that of the encoding, once there is one, and else --label.
func (t *trainer) labelColumn() string {
	if t.encoding == nil {
		return t.label
	}
	return t.encoding.labels().Columns[0]
}

func (e *encoding) labels() tabular.FieldInfo { return e.fields[len(e.forms)] }

// encodingFor returns the one that the model was saved with, or else learns one and has it saved. It also returns the table's
// values, if learning has loaded them.
func (t *trainer) encodingFor(ctx context.Context, data dataSet) (e *encoding, loaded []any, err error) {
	if saved := t.metadata[encoderKey]; saved != "" {
		e, err = t.inheritedEncoding(saved)
		return e, nil, err
	}
	p, fields, err := t.plan(data.table)
	if err != nil {
		return nil, nil, err
	}
	var encoder *tabular.Encoder
	if t.stream || p.hasOneHot { // a one-hot column of ids must be refused before it fills the memory
		encoder, err = tabular.Learn(ctx, data.table, fields...)
	} else {
		encoder, loaded, err = tabular.Load(ctx, data.table, fields...)
	}
	if err != nil {
		return nil, nil, err
	}
	if !data.isTraining() && isLearned(encoder.Fields()) {
		return nil, nil, errNothingLearned
	}
	e, err = newEncoding(encoder, t.network.inputs)
	if err != nil {
		return nil, nil, err
	}
	t.warnOfColumnOrder(ctx, e)
	if !data.isTraining() {
		return e, loaded, nil
	}
	text, err := json.Marshal(encoder)
	t.metadata[encoderKey] = string(text)
	return e, loaded, err
}

// plan returns a field for each of the model's inputs, and then one for the labels.
func (t *trainer) plan(files *tabular.Files) (*planner, []tabular.Field, error) {
	p, err := t.newPlanner(files)
	if err != nil {
		return nil, nil, err
	}
	label, err := files.Column(t.label)
	if err != nil {
		return nil, nil, fmt.Errorf("name the column of the targets with --label: %w", err)
	}
	fields, err := p.inputs(t.network.inputs, label.Name)
	if err != nil {
		return nil, nil, err
	}
	return p, append(fields, p.labels(label, t.loss, t.network.inputs)), nil
}

func (t *trainer) inheritedEncoding(saved string) (*encoding, error) {
	e, err := savedEncoding(saved, t.network.inputs)
	if err != nil {
		return nil, err
	}
	if column := e.labels().Columns[0]; t.namesLabel && !strings.EqualFold(strings.TrimSpace(t.label), column) {
		return nil, fmt.Errorf("the model was saved with an encoding whose targets are column %q, and --label is %q; to learn another, pass --relearn", column, t.label)
	}
	return e, nil
}

// readWhole reads the files only if their values have not been loaded.
func (t *trainer) readWhole(ctx context.Context, files *tabular.Files, loaded []any) (_ examples, err error) {
	var fields []*tensor.Tensor
	if loaded == nil {
		fields, err = t.encoding.read(ctx, files)
	} else {
		fields, err = t.encoding.fit(loaded)
	}
	if err != nil {
		return examples{}, err
	}
	return inMemory(fields, "rows", t.loss), nil
}

// readAsStream passes over the rows once, so that their number is known, and a bad one is found before any training.
func (t *trainer) readAsStream(ctx context.Context, files *tabular.Files) (e examples, _ error) {
	const rowsAtATime = 1024 // which the fingerprint depends on
	stream, err := t.encoding.encoder.Stream(files, rowsAtATime)
	if err != nil {
		return e, err
	}
	hash, rows := crc32.NewIEEE(), 0
	for b, err := range stream.Epoch(ctx, dataset.Cursor{}) {
		if err != nil {
			return e, err
		}
		for _, field := range b.Fields {
			hash.Write(field.Bytes())
		}
		e.labels.add(b.Fields[len(b.Fields)-1], t.loss)
		rows += b.Len()
	}
	e.fingerprint = func() string { return fmt.Sprintf("%d streamed rows with CRC %08x", rows, hash.Sum32()) }
	e.open = func(batch int, options ...dataset.Option) (source, error) {
		stream, err := t.encoding.encoder.Stream(files, batch, options...)
		return fitted{stream, t.encoding.forms, rows, batch}, err
	}
	return e, nil
}
