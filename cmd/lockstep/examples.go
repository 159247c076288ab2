package main

import (
	"context"
	"fmt"
	"hash/crc32"
	"iter"
	"slices"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/tensor"
)

// A source gives batches of the model's inputs and then the labels.
type source interface {
	dataset.Source
	Batches() int
}

// examples are what a model trains on, or is tested on. The zero value is none.
type examples struct {
	open    func(batch int, options ...dataset.Option) (source, error)
	tensors []*tensor.Tensor // if they are in memory
	labels  labelRange

	// fingerprint tells them from others. Checkpoints hold it, so its form must not change.
	fingerprint func() string
}

// inMemory takes the inputs and then the labels. The kind is a word for the examples.
func inMemory(fields []*tensor.Tensor, kind, loss string) examples {
	e, labels := examples{tensors: fields}, fields[len(fields)-1]
	e.labels.add(labels, loss)
	e.open = func(batch int, options ...dataset.Option) (source, error) {
		return dataset.NewTable(asFields(fields), batch, options...)
	}
	e.fingerprint = func() string {
		hash := crc32.NewIEEE()
		for _, field := range fields {
			hash.Write(field.Bytes())
		}
		return fmt.Sprintf("%d %s with CRC %08x", labels.Shape()[0], kind, hash.Sum32())
	}
	return e
}

func asFields(tensors []*tensor.Tensor) (fields []any) {
	for _, t := range tensors {
		fields = append(fields, t)
	}
	return fields
}

func (e examples) bytes() (total int) {
	for _, t := range e.tensors {
		total += len(t.Bytes())
	}
	return total
}

// A labelRange is what is checked of the labels before any time is spent on training.
type labelRange struct {
	source          string   // for messages
	names           []string // of the classes, if the labels have been numbered from those
	isColumn        bool
	ignores         bool    // some are nn.IgnoredLabel
	lowest, highest float64 // of the others, and 0
}

func (r *labelRange) add(labels *tensor.Tensor, loss string) {
	for _, value := range numbers(labels) {
		if loss == crossEntropy && value == nn.IgnoredLabel {
			r.ignores = true
		} else {
			r.lowest, r.highest = min(r.lowest, value), max(r.highest, value)
		}
	}
}

// within reports whether they are from 0 to a limit, which a NaN is not.
func (r labelRange) within(limit int) bool { return r.lowest >= 0 && r.highest <= float64(limit) }

func (r labelRange) check(loss string) error {
	switch {
	case loss != binaryCrossEntropy || r.within(1):
		return nil
	case r.names != nil:
		return fmt.Errorf("%s has the classes %s, but --loss %s takes two; look for other spellings, or choose %s", r.source, someOf(r.names), loss, crossEntropy)
	}
	return fmt.Errorf("%s has values outside 0 to 1, which --loss %s cannot take; scale them, or choose another loss%s", r.source, loss, r.hint())
}

func (r labelRange) checkClasses(classes int) error {
	switch {
	case r.within(classes - 1):
		return nil
	case r.names != nil:
		return fmt.Errorf("%s has the %d classes %s, but the model gives %d; look for other spellings, or give the model an output for each",
			r.source, len(r.names), someOf(r.names), classes)
	}
	return fmt.Errorf("%s has labels outside 0 to %d, which are the model's classes; number them from 0, and mark any to leave out with %d%s",
		r.source, classes-1, nn.IgnoredLabel, r.hint())
}

func (r labelRange) hint() string {
	if !r.isColumn {
		return ""
	}
	return "; to have its values numbered, name the column in --categories"
}

// someOf quotes the first of some names.
func someOf(names []string) string {
	const most = 12
	if len(names) <= most {
		return fmt.Sprintf("%.60q", names)
	}
	return fmt.Sprintf("%.60q and %d more", names[:most], len(names)-most)
}

// An inputForm is the type and the shape of one example that an input takes. A nil shape leaves the examples' own.
type inputForm struct {
	dtype tensor.DType
	shape tensor.Shape
}

// fitForms gives the first fields their inputs' forms. The slice is left alone.
func fitForms(fields []*tensor.Tensor, forms []inputForm) (_ []*tensor.Tensor, err error) {
	fields = slices.Clone(fields)
	for i, form := range forms {
		if x := fields[i]; form.shape != nil {
			fields[i], err = tensor.WrapBytes(x.DType(), slices.Concat(x.Shape()[:1], form.shape), x.Bytes())
		}
		if err == nil {
			fields[i], err = converted(fields[i], form.dtype)
		}
		if err != nil {
			return nil, err
		}
	}
	return fields, nil
}

// A fitted source reads its examples as it goes, and gives them the forms of the model's inputs.
type fitted struct {
	dataset.Source
	forms            []inputForm
	examples, length int // in all, and of a batch
}

func (f fitted) Len() int     { return f.examples }
func (f fitted) Batches() int { return 1 + (f.examples-1)/f.length }

func (f fitted) Epoch(ctx context.Context, from dataset.Cursor) iter.Seq2[dataset.Batch, error] {
	return func(yield func(dataset.Batch, error) bool) {
		for b, err := range f.Source.Epoch(ctx, from) {
			if err == nil {
				b.Fields, err = fitForms(b.Fields, f.forms)
			}
			if err != nil {
				yield(b, inFlagTerms(err))
				return
			}
			if !yield(b, nil) {
				return
			}
		}
	}
}
