package delimited

import (
	"encoding/csv"
	"io"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/lockstep/lockstep/dataset/internal/table"
)

type located struct {
	Cells []string
	Lines []int64
	End   int64
}

// compare checks that whatever encoding/csv accepts gives the same here. The first block ends at so many bytes into the text.
func compare(t interface{ Fatalf(string, ...any) }, text string, cut int) {
	text = strings.Repeat("x", blockSize-1-min(cut, blockSize-2)) + "\n" + text
	reference := csv.NewReader(strings.NewReader(text))
	reference.FieldsPerRecord = -1
	r := newRecords(strings.NewReader(text), ',', table.Position{})
	for {
		cells, err := reference.Read()
		if err != nil && err != io.EOF {
			return
		}
		want := located{End: reference.InputOffset()}
		for i, cell := range cells {
			line, _ := reference.FieldPos(i)
			want.Cells, want.Lines = append(want.Cells, strings.TrimSpace(cell)), append(want.Lines, int64(line))
		}
		if err == nil && len(filled(want.Cells)) == 0 {
			continue
		}
		cells, ours := r.next()
		got := located{Cells: cells, End: r.after.Offset}
		for i := range cells {
			got.Lines = append(got.Lines, r.line(i))
		}
		if diff := cmp.Diff(want, got); diff != "" || ours != err { //nolint:errorlint // both are nil or io.EOF
			t.Fatalf("got %v, want %v\n%s", ours, err, diff)
		}
		if err != nil {
			return
		}
	}
}

func TestRecordsAreThoseOfEncodingCSV(t *testing.T) {
	const cell = `([a é\t]{0,10}|"([a ,\n]|""|\r\n){0,4}")`
	rapid.Check(t, func(t *rapid.T) {
		text := rapid.StringMatching(`(`+cell+`(,|,|\n|\r\n)){0,12}`+cell).Draw(t, "text")
		for _, cut := range rapid.SliceOfN(rapid.IntRange(0, len(text)), 5, 5).Draw(t, "cuts") {
			compare(t, text, cut)
		}
	})
}

func FuzzRecords(f *testing.F) {
	f.Add("a,\"b\"\"\r\nc\",\r\n\n d ,e", uint8(5))
	f.Fuzz(func(t *testing.T, text string, cut uint8) {
		if !strings.Contains(strings.ReplaceAll(text, "\r\n", ""), "\r") { // which ends a line only here
			compare(t, text, int(cut))
		}
	})
}
