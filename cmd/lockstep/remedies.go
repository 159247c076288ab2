package main

import (
	"errors"
	"fmt"
	"strings"
)

// flagTerms puts what a user of the command can do in the place of the remedies that the library gives to Go programs. It has
// pairs, as strings.NewReplacer takes them.
var flagTerms = []string{
	"tabular.WithDecimalMark", "--decimal-mark",
	"tabular.WithHeaderLine", "--header-line",
	"tabular.WithColumnNames", "--columns",
	"dataset.WithShuffleWindow or the batch size", "--shuffle-window or --batch",
	"as images.Resize does", "as --image-size does",
	"give the header's line", "give --header-line the header's line",
	"give either a line from 1 on, or the names for files without a header", "give either --header-line or --columns",
	"a Parquet file; open it as one", "a Parquet file; end its name with .parquet",
	"read it as a stream", "train with --stream, or split the table",
	"leave the column out", "leave the column out with --ignore",
	"to take the mean of; leave it out", "to take the mean of; fill it in, or leave it out with --ignore",
	"let the field fill it, with Fill or FillMean", "pass --missing NUMBER, or for an input of floats --missing mean",
	"fill with another", "give --missing another",
	"read the column as categories", "name the value in --missing-words or the column in --categories",
	"read the column as floats", "give the model an input of floats",
	"for the field's type; correct it, or choose a wider type", "for the model's input; correct it, or give the input a wider type",
	"choose a wider type with As", "give the model's input a wider type",
	"state it with Length", "give the first row a list",
	"give it a Length, or a field of its own", "give the model an input of that name, or leave it out with --ignore",
	"give all lists one length, or read them as ids", "give all lists one length, or if they are ids, give the model an input of integers",
	"raise that, or shorten the list", "give the model a longer input, or shorten the list",
	"raise the count, or hash the column", "or name the column in --hash or --categories",
	"say what separates its elements", "say what separates its elements with --list-separator",
	"a row has one class, not a list; use OneHot for several", "a row has one class, not a list; give a vector of zeros and ones for several",
	"learn from data that has it", "train on data that has it, with --relearn if the model was saved with other classes",
	"leave out the mean and the deviation, or take float32", "leave out --image-mean and --image-std, or give the model an input of floats",
	"get its newest checkpoint with Checkpoints.Restore", "resume from it with --checkpoint",
}

// savedTerms come before flagTerms where a saved encoding takes the place of the flags.
var savedTerms = []string{
	"let the field fill it, with Fill or FillMean", "train the model again with --relearn and --missing, since its saved encoding fills nothing in",
}

// targetTerms come first for the column of the targets, which no flag fills in and whose type follows from --loss.
var targetTerms = []string{
	"fill it in, delete the row, or let the field fill it, with Fill or FillMean", "every row needs its target, so fill it in or delete the row",
	"read the column as floats", "for a regression, pass --loss squared-error",
	"read the column as categories", "for classes, pass --loss cross-entropy and name the column in --categories",
}

// A rewordedError keeps the cause, by which an interruption is known.
type rewordedError struct {
	error
	terms []string
}

func (e rewordedError) Error() string {
	return strings.NewReplacer(e.terms...).Replace(e.error.Error())
}
func (e rewordedError) Unwrap() error { return e.error }

func inFlagTerms(err error) error { return rewordedError{err, flagTerms} }

// inTargetTerms rewords an error about a cell of the targets' column, and leaves any other as it is.
func inTargetTerms(err error, column string) error {
	if err == nil || !strings.Contains(err.Error(), fmt.Sprintf(", column %q: ", column)) {
		return err
	}
	return rewordedError{err, targetTerms}
}

// A misfitError is found in a step, but is one of the flags, so the step's devices and lines of Go are left out of its message.
type misfitError struct{ error }

func messageOf(err error) string {
	if misfit, ok := errors.AsType[misfitError](err); ok {
		return misfit.Error()
	}
	return err.Error()
}

// explainLookup adds to the error of an index that is out of range how many rows the columns' ids need.
func (e *encoding) explainLookup(err error) error {
	if e == nil || err == nil || !strings.Contains(err.Error(), "an embedding's tokens") {
		return err
	}
	var needs []string
	for _, field := range e.fields[:len(e.forms)] {
		if field.DType.IsInteger() && field.IDs > 0 {
			needs = append(needs, fmt.Sprintf("%d for %s", field.IDs, someOf(field.Columns)))
		}
	}
	if len(needs) == 0 {
		return err
	}
	return fmt.Errorf("%w; the embeddings need these rows, with row 0 for unseen values: %s; enlarge the one that is too small, or give its size in --hash COLUMN=ROWS",
		err, strings.Join(needs, ", "))
}
