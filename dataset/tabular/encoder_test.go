package tabular_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/dataset/tabular"
	"github.com/lockstep/lockstep/tensor"
)

const shop = `x,big,same,gap,flag,city,label,tags,ids,vector
1000000001,9007199254740993,0.1,2,true,Rome,10,b|a,3 1,"[1, 10]"
1000000003,-1,0.1,,FALSE,,9,,,"[3, 10]"
1000000001,2.0,0.1,NA,true,Oslo,10,c,2,"[1, 10]"
1000000003,0,0.1,4,true,Rome,9.0,a|a|b,4,"[3, 10]"
`

var encodings = []struct {
	field tabular.Field
	want  string
}{
	{tabular.Numbers("x", "same").Standardize(), "[4 2] [-1 0 1 0 -1 0 1 0]"},
	{tabular.Number("big").As(tensor.Int64), "[4] [9007199254740993 -1 2 0]"},
	{tabular.Numbers("gap").FillMean(), "[4 1] [2 3 3 4]"},
	{tabular.Number("gap").Fill(0).Standardize().As(tensor.BFloat16), "[4] [-1 -3 -3 1]"},
	{tabular.Number("flag").As(tensor.Bool), "[4] [1 0 1 1]"},
	{tabular.Number("vector").Standardize(), "[4 2] [-1 0 1 0 -1 0 1 0]"},
	{tabular.Categories("city"), "[4] [2 0 1 2]"},
	{tabular.Categories("city").MinCount(2), "[4] [1 0 0 1]"},
	{tabular.Classes("label"), "[4] [1 0 1 0]"},
	{tabular.Categories("tags").Split("|").MaxValues(2), "[4 3] [2 1 0 0 0 0 0 0 0 1 1 2]"},
	{tabular.OneHot("tags").Split("|"), "[4 3] [1 1 0 0 0 0 0 0 1 1 1 0]"},
	{tabular.IDs("ids", 5).Split(" ").Length(3), "[4 3] [3 1 0 0 0 0 2 0 0 4 0 0]"},
	{tabular.Concat(tabular.Number("flag"), tabular.OneHot("city"), tabular.Number("gap").Fill(9)), "[4 4] [1 0 1 2 0 0 0 9 1 1 0 9 1 0 1 4]"},
	{tabular.Hashed("label", 1000), fmt.Sprint("[4] ", must(dataset.HashIDs([]string{"10", "9", "10", "9"}, 1000)))},
}

func TestEncodingsAreTheSameLoadedLearnedAndSaved(t *testing.T) {
	files := must(open(t, shop))
	for i, c := range encodings {
		loaded, tensors, err := tabular.Load(t.Context(), files, c.field)
		if got := show(tensors); got != c.want || err != nil {
			t.Fatalf("case %d: got %s and %v, want %s", i, got, err, c.want)
		}
		saved := must(json.Marshal(must(tabular.Learn(t.Context(), files, c.field))))
		var restored tabular.Encoder
		if err := json.Unmarshal(saved, &restored); err != nil {
			t.Fatal(err)
		}
		if !bytes.Equal(saved, must(json.Marshal(loaded))) || !bytes.Equal(saved, must(json.Marshal(restored))) {
			t.Errorf("case %d: Learn saves %s, and Load %s", i, saved, must(json.Marshal(loaded)))
		}
		if got := show(must(restored.Read(t.Context(), files))); got != c.want {
			t.Errorf("case %d: the restored encoder gives %s, want %s", i, got, c.want)
		}
	}
}

func TestStandardizingIsAccurateFarFromZero(t *testing.T) {
	var text strings.Builder
	text.WriteString("x,y\n")
	for i := range 9999 {
		fmt.Fprintf(&text, "%d,a\n", int64(1e15)+int64(i))
	}
	_, tensors, err := tabular.Load(t.Context(), must(open(t, text.String())), tabular.Number("x").Standardize().As(tensor.Float64))
	if err != nil {
		t.Fatal(err)
	}
	got, want := floats(tensors[0].(*tensor.Tensor))[0], -4999/math.Sqrt((9999*9999-1)/12.0)
	if math.Abs(got-want) > 1e-14 {
		t.Errorf("the first number is %v, want %v", got, want)
	}
}

func TestFieldsTellTheirSizes(t *testing.T) {
	encoder := must(tabular.Learn(t.Context(), must(open(t, shop)),
		tabular.Concat(tabular.Number("vector"), tabular.OneHot("city")), tabular.Categories("tags").Split("|"), tabular.Classes("label"), tabular.Number("label")))
	want := []tabular.FieldInfo{
		{Columns: []string{"vector", "city"}, DType: tensor.Float32, Shape: tensor.Shape{4}, Learned: true, Parts: []tabular.FieldInfo{
			{Columns: []string{"vector"}, DType: tensor.Float32, Shape: tensor.Shape{2}},
			{Columns: []string{"city"}, DType: tensor.Float32, Shape: tensor.Shape{2}, Names: []string{"Oslo", "Rome"}, Learned: true},
		}},
		{Columns: []string{"tags"}, DType: tensor.Int64, Shape: tensor.Shape{-1}, IDs: 4, Names: []string{"", "a", "b", "c"}, Learned: true},
		{Columns: []string{"label"}, DType: tensor.Int64, Shape: tensor.Shape{}, IDs: 2, Names: []string{"9", "10"}, Learned: true},
		{Columns: []string{"label"}, DType: tensor.Float32, Shape: tensor.Shape{}},
	}
	if diff := cmp.Diff(want, encoder.Fields()); diff != "" {
		t.Error(diff)
	}
}

func TestUnseenValues(t *testing.T) {
	encoder := must(tabular.Learn(t.Context(), must(open(t, shop)), tabular.Categories("city"), tabular.Classes("label")))
	if got := show(must(encoder.Read(t.Context(), must(open(t, "label,city\n9,Bern\n"))))); got != "[1] [0]; [1] [0]" {
		t.Errorf("an unseen category gives %s", got)
	}
	_, err := encoder.Read(t.Context(), must(open(t, "label,city\n11,Rome\n")))
	wantError(t, err, tensor.InvalidArgument, `line 2, column "label": "11" is not one of the classes`)
}

func TestSelectedFieldsNeedOnlyTheirColumns(t *testing.T) {
	encoder := must(tabular.Learn(t.Context(), must(open(t, clean)), tabular.Number("price"), tabular.Classes("n"), tabular.Categories("city")))
	unlabeled := must(open(t, "city,price\nOslo,4\n"))
	if got := show(must(must(encoder.Select(2, 0)).Read(t.Context(), unlabeled))); got != "[1] [2]; [1] [4]" {
		t.Errorf("got %s", got)
	}
	_, err := encoder.Read(t.Context(), unlabeled)
	wantError(t, err, tensor.InvalidArgument, `no column "n"`)
	_, err = encoder.Select(3)
	wantError(t, err, tensor.InvalidArgument, "no field 3")
	_, err = encoder.Select()
	wantError(t, err, tensor.InvalidArgument, "at least one field")
}

func TestAStandardizedNumberMustFitItsType(t *testing.T) {
	encoder := must(tabular.Learn(t.Context(), must(open(t, "x\n1000000\n1000002\n")), tabular.Number("x").Standardize().As(tensor.Float16)))
	_, err := encoder.Read(t.Context(), must(open(t, "x\n1000004\n0\n")))
	wantError(t, err, tensor.InvalidArgument, `line 3, column "x": "0" is out of range`)
	_, err = load(t, "x\n1000000\n1000002\n", nil, tabular.Number("x").Fill(0).Standardize().As(tensor.Float16))
	wantError(t, err, tensor.InvalidArgument, "once it is standardized")
}

func TestUnsuitableFieldsAreRefused(t *testing.T) {
	for want, field := range map[string]tabular.Field{
		"has 0 columns":            {},
		"no one type":              tabular.Concat(tabular.Number("x"), tabular.Categories("city")),
		"cannot be joined":         tabular.Concat(tabular.IDs("x", 0), tabular.IDs("vector", 0)),
		"only numbers":             tabular.Categories("city").Standardize(),
		"a type of floats":         tabular.Number("x").As(tensor.Int32).FillMean(),
		"cannot hold the value":    tabular.Number("gap").As(tensor.Uint8).Fill(-1),
		"cannot hold its 1000 ids": tabular.Hashed("x", 1000).As(tensor.Int8),
		"2 or more":                tabular.Hashed("x", 1),
		"is out of range":          tabular.Number("x").As(tensor.Int16),
		"not a whole number":       tabular.Number("same").As(tensor.Int64),
		"not an id from 0 to 3":    tabular.IDs("ids", 4).Split(" "),
		"has 3 ids":                tabular.Categories("tags").Split("|").Length(2),
		"has 1 numbers, not 2":     tabular.Number("ids").Split(" ").Fill(0),
		"needs its class":          tabular.Classes("city"),
	} {
		_, err := load(t, shop, nil, field)
		wantError(t, err, tensor.InvalidArgument, want)
	}
}

func TestDamagedEncodersAreRefused(t *testing.T) {
	saved := string(must(json.Marshal(must(tabular.Learn(t.Context(), must(open(t, shop)), tabular.Number("x").Standardize(), tabular.Classes("label"))))))
	const want = `{"version":1,"fields":[{"type":"float32","columns":[{"column":"x","encoding":"numbers","standardize":true,"mean":[1000000002],"deviation":[1]}]},` +
		`{"type":"int64","columns":[{"column":"label","encoding":"classes","vocabulary":["9","10"]}]}]}`
	if saved != want {
		t.Errorf("saved %s, want %s", saved, want)
	}
	for from, to := range map[string]string{`[1]`: `[0]`, `[1000000002]`: `[]`, `"10"`: `"9"`, "float32": "float", "classes": "words", `"mean"`: `"median"`, `"version":1`: `"version":0`} {
		wantError(t, json.Unmarshal([]byte(strings.Replace(want, from, to, 1)), new(tabular.Encoder)), tensor.DataLoss, "damaged")
	}
	wantError(t, json.Unmarshal([]byte(`{"version":2,"more":1}`), new(tabular.Encoder)), tensor.Unimplemented, "version 2")
}

func TestLearnReadsOnlyIfItMust(t *testing.T) {
	path := write(t, t.TempDir(), "shop.csv", shop)
	files := must(tabular.OpenCSV([]string{path}))
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := tabular.Learn(cancelled, files, tabular.Categories("city"))
	if tensor.CodeOf(err) != tensor.Canceled {
		t.Errorf("a cancelled pass gives %v", err)
	}
	if err := os.Remove(path); err != nil {
		t.Fatal(err)
	}
	if _, err := tabular.Learn(t.Context(), files, tabular.Number("x"), tabular.Hashed("city", 9)); err != nil {
		t.Error(err)
	}
}
