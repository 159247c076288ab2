package tabular_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/dataset/tabular"
	"github.com/lockstep/lockstep/tensor"
)

// epoch returns the values of each batch's fields, and the cursors after the batches.
func epoch(t *testing.T, source dataset.Source, from dataset.Cursor) (batches [][][]float64, cursors []dataset.Cursor, err error) {
	t.Helper()
	for batch, err := range source.Epoch(t.Context(), from) {
		if err != nil {
			return nil, nil, err
		}
		var fields [][]float64
		for _, field := range batch.Fields {
			fields = append(fields, floats(field))
		}
		batches, cursors = append(batches, fields), append(cursors, batch.Next)
	}
	return batches, cursors, nil
}

// checkStream compares a stream with the whole table, and with itself from each cursor. It returns the error of loading.
func checkStream(t *testing.T, files *tabular.Files, fields []tabular.Field) error {
	t.Helper()
	encoder, tensors, err := tabular.Load(t.Context(), files, fields...)
	if err != nil {
		return err
	}
	want, _, _ := epoch(t, must(dataset.NewTable(tensors, 2)), dataset.Cursor{})
	stream := must(encoder.Stream(files, 2))
	_, cursors, _ := epoch(t, stream, dataset.Cursor{})
	for i, from := range slices.Insert(cursors, 0, dataset.Cursor{}) {
		got, _, err := epoch(t, stream, from)
		if diff := cmp.Diff(want[i:], got, cmpopts.EquateEmpty()); diff != "" || err != nil {
			t.Errorf("from batch %d: %v\n%s", i, err, diff)
		}
	}
	return nil
}

// parts writes 25 rows to files that are each saved in another way.
func parts(t *testing.T) (folder string) {
	folder = t.TempDir()
	rows := func(first, count int) string {
		text := "x,ids\n"
		for i := first; i < first+count; i++ {
			text += fmt.Sprintf("%d.5,%s\n", i, strings.Repeat("7|", i%4))
		}
		return text
	}
	write(t, folder, "a.csv", "\ufeffA title\n"+rows(0, 7))
	write(t, folder, "b.csv", rows(7, 0))
	write(t, folder, "c.csv.gz", zipped(rows(7, 9)))
	write(t, folder, "d.csv", utf16(rows(16, 8)))
	write(t, folder, "e.csv", "IDS;X\r1|2;24,5\r")
	return folder
}

func TestStreamsOverSeveralFilesResume(t *testing.T) {
	files := must(tabular.OpenCSV([]string{parts(t)}))
	if err := checkStream(t, files, []tabular.Field{tabular.Number("x").Standardize(), tabular.IDs("ids", 0).Split("|").Length(3)}); err != nil {
		t.Error(err)
	}
}

func TestLongTablesAreTheSameWholeAndStreamed(t *testing.T) {
	var text strings.Builder
	text.WriteString("x,words\n")
	for i := range 2 * 4096 {
		fmt.Fprintf(&text, "%d,w%d %s\n", i, 99-i%100, strings.Repeat("late ", i/8191))
	}
	files := must(open(t, text.String()))
	encoder, tensors, err := tabular.Load(t.Context(), files, tabular.Number("x").Standardize(), tabular.Categories("words").Split(" "))
	if err != nil {
		t.Fatal(err)
	}
	want, _, _ := epoch(t, must(dataset.NewTable(tensors, 10_000)), dataset.Cursor{})
	got, _, err := epoch(t, must(encoder.Stream(files, 10_000)), dataset.Cursor{})
	if diff := cmp.Diff(want, got); diff != "" || err != nil || len(got[0][1]) != 4*4096 {
		t.Error(err, diff)
	}
}

func TestAMaskShowsAnEmptyList(t *testing.T) {
	files := must(open(t, "x,ids\n1,[]\n2,[4 5]\n"))
	stream := must(must(tabular.Learn(t.Context(), files, tabular.IDs("ids", 0))).Stream(files, 2, dataset.WithMask(0)))
	got, _, err := epoch(t, stream, dataset.Cursor{})
	if fmt.Sprint(got) != "[[[0 0 4 5] [0 0 1 1]]]" {
		t.Errorf("got %v and %v", got, err)
	}
}

func TestPartitionsMakeUpShuffledBatches(t *testing.T) {
	files := must(tabular.OpenCSV([]string{parts(t)}))
	encoder := must(tabular.Learn(t.Context(), files, tabular.Number("x"), tabular.IDs("ids", 0).Split("|")))
	stream := func(start, stop int) *dataset.Stream {
		return must(encoder.Stream(files, 4, dataset.WithShuffle(1), dataset.WithShuffleWindow(10), dataset.WithPartition(start, stop, 3)))
	}
	want, cursors, err := epoch(t, stream(0, 3), dataset.Cursor{})
	if len(want) != 7 {
		t.Fatalf("got %d batches and %v", len(want), err)
	}
	got, _, _ := epoch(t, stream(0, 1), cursors[2])
	rest, _, _ := epoch(t, stream(1, 3), cursors[2])
	for i := range got {
		for field := range got[i] {
			got[i][field] = append(got[i][field], rest[i][field]...)
		}
	}
	if diff := cmp.Diff(want[3:], got); diff != "" {
		t.Error(diff)
	}
}

func TestAResumeKnowsItsLineAndItsFile(t *testing.T) {
	folder := t.TempDir()
	files := must(tabular.OpenCSV([]string{write(t, folder, "a.csv", "x,note\n1,\"a\nb\"\n\n2,\n3,\nfour,\n")}))
	encoder := must(tabular.Learn(t.Context(), files, tabular.Number("x")))
	stream := must(encoder.Stream(files, 1))
	var cursor dataset.Cursor
	for batch, err := range stream.Epoch(t.Context(), cursor) {
		if err == nil {
			cursor = batch.Next
		}
	}
	_, _, err := epoch(t, stream, cursor)
	wantError(t, err, tensor.InvalidArgument, `line 7, column "x": "four"`)

	changed := must(tabular.OpenCSV([]string{write(t, folder, "a.csv", "x,note\n1,\"a\nb\"\n\n2,\n3,\n4444,\n")}))
	_, _, err = epoch(t, stream, cursor)
	wantError(t, err, tensor.FailedPrecondition, "has changed since it was opened")
	_, _, err = epoch(t, must(encoder.Stream(changed, 1)), cursor)
	wantError(t, err, tensor.FailedPrecondition, "resume with the data that it was made on")
}
