package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/dataset/tabular"
	"github.com/lockstep/lockstep/onnx"
	"github.com/lockstep/lockstep/tensor"
)

// An encoding turns the rows of a table into a model's inputs and, for training, its labels.
type encoding struct {
	encoder *tabular.Encoder
	fields  []tabular.FieldInfo // of the inputs, and then of any labels
	forms   []inputForm
}

func isLearned(fields []tabular.FieldInfo) bool {
	return slices.ContainsFunc(fields, func(field tabular.FieldInfo) bool { return field.Learned })
}

// newEncoding checks that the encoder's first fields fit the inputs.
func newEncoding(encoder *tabular.Encoder, inputs []onnx.Value) (*encoding, error) {
	e := &encoding{encoder: encoder, fields: encoder.Fields()}
	for i, input := range inputs {
		form, fits := formFor(e.fields[i], input)
		if !fits {
			return nil, errMisfit(e.fields[i], input)
		}
		e.forms = append(e.forms, form)
	}
	return e, nil
}

func formFor(field tabular.FieldInfo, input onnx.Value) (form inputForm, fits bool) {
	form.dtype = field.DType
	if len(input.Shape) == 0 {
		return form, true
	}
	wanted := input.Shape[1:]
	switch {
	case slices.EqualFunc(wanted, field.Shape, func(want, have int) bool { return want < 0 || want == have }):
	case len(field.Shape) == 0 && len(wanted) == 1 && wanted[0] < 0:
		form.shape = tensor.Shape{1}
	case widthOf(input) >= 0 && widthOf(input) == widthOfField(field):
		form.shape = wanted
	default:
		return form, false
	}
	return form, true
}

// widthOfField is -1 for lists whose length varies.
func widthOfField(field tabular.FieldInfo) int {
	if len(field.Shape) == 0 {
		return 1
	}
	return field.Shape[0]
}

func errMisfit(field tabular.FieldInfo, input onnx.Value) error {
	width, remedy := widthOfField(field), "leave columns out with --ignore, or give the model an input of that size"
	switch {
	case width < 0:
		return fmt.Errorf("the model's input %q is %v, but column %s has lists of any length; give the input two axes", input.Name, input, someOf(field.Columns))
	case width > len(field.Columns):
		remedy = "a column of text gives one for each of its categories, so " + remedy
	case len(field.Columns) == 1 && input.DType.IsInteger():
		remedy = "if its cells are lists, give their --list-separator"
	}
	return fmt.Errorf("the model's input %q is %v, but the columns %s give %d values for each row; %s%s",
		input.Name, input, someOf(field.Columns), width, remedy, oneHotWidths(field))
}

// oneHotWidths tells how many categories each such column has, which shows a column of ids or a stray spelling.
func oneHotWidths(field tabular.FieldInfo) (text string) {
	for _, column := range partsOf(field) {
		if column.DType.IsFloat() && len(column.Names) > 0 {
			text += fmt.Sprintf("; column %q has the %d categories %s", column.Columns[0], len(column.Names), someOf(column.Names))
		}
	}
	return text
}

// savedEncoding reads one that a model was saved with.
func savedEncoding(text string, inputs []onnx.Value) (*encoding, error) {
	encoder := new(tabular.Encoder)
	if err := json.Unmarshal([]byte(text), encoder); err != nil {
		return nil, fmt.Errorf("the model's metadata %q: %w", encoderKey, err)
	}
	if fields := len(encoder.Fields()); fields != len(inputs)+1 {
		return nil, fmt.Errorf("the model's metadata %q has %d fields, and needs one for each of its %d inputs and one for the targets", encoderKey, fields, len(inputs))
	}
	return newEncoding(encoder, inputs)
}

// savedInputs is savedEncoding for a table that need have no labels. It also returns the names of any classes.
func savedInputs(text string, inputs []onnx.Value) (_ *encoding, classes []string, _ error) {
	e, err := savedEncoding(text, inputs)
	if err != nil {
		return nil, nil, err
	}
	classes = e.labels().Names
	places := make([]int, len(inputs))
	for i := range places {
		places[i] = i
	}
	e.encoder, err = e.encoder.Select(places...)
	return e, classes, err
}

var errNothingLearned = errors.New("its columns need a vocabulary or a scale, which only training data or a saved encoding can give; " +
	"train on a table with lockstep train --data, or leave out the columns of text with --ignore")

// plainInputs returns an encoding that needs nothing to be learned.
func (f *tableFlags) plainInputs(ctx context.Context, files *tabular.Files, inputs []onnx.Value) (*encoding, error) {
	p, err := f.newPlanner(files)
	if err != nil {
		return nil, err
	}
	label, _ := files.Column(defaultLabel) // which a table may well lack
	fields, err := p.inputs(inputs, label.Name)
	if err != nil {
		return nil, err
	}
	encoder, err := tabular.Learn(ctx, files, fields...)
	if err != nil {
		return nil, err
	}
	if isLearned(encoder.Fields()) {
		return nil, errNothingLearned
	}
	return newEncoding(encoder, inputs)
}

func (e *encoding) read(ctx context.Context, files *tabular.Files) ([]*tensor.Tensor, error) {
	values, err := e.encoder.Read(ctx, files)
	if err != nil {
		return nil, err
	}
	return e.fit(values)
}

// fit gives the encoder's values the shapes of the inputs.
func (e *encoding) fit(values []any) ([]*tensor.Tensor, error) {
	fields := make([]*tensor.Tensor, len(values))
	for i, value := range values {
		fields[i] = value.(*tensor.Tensor)
	}
	return fitForms(fields, e.forms)
}
