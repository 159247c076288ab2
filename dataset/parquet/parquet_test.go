package parquet_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"go.uber.org/goleak"

	"github.com/lockstep/lockstep/dataset/internal/table"
	"github.com/lockstep/lockstep/dataset/parquet"
	"github.com/lockstep/lockstep/dataset/tabular"
	"github.com/lockstep/lockstep/tensor"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var variants = []string{"none", "snappy", "gzip", "zstd", "brotli", "lz4", "delta"}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func open(name string) *tabular.Files {
	return must(parquet.Open([]string{filepath.Join("testdata", name)}))
}

// cells returns each column that can be read, from a row of each file on, with its cells as lists of text.
func cells(files *tabular.Files, from int64) (map[string][][]*string, error) {
	all := map[string][][]*string{}
	for _, file := range (*table.Set)(files).Files() {
		for i, column := range file.Columns() {
			if column.Kind == table.Unsupported {
				continue
			}
			rows := must(file.Open([]int{i}, table.Position{Offset: from}))
			row, err := rows.Next()
			for ; err == nil; row, err = rows.Next() {
				all[column.Name] = append(all[column.Name], texts(row[0], column.List))
			}
			if err := errors.Join(rows.Close(), err); !errors.Is(err, io.EOF) {
				return nil, err
			}
		}
	}
	return all, nil
}

func texts(cell table.Cell, list bool) []*string {
	if !list {
		cell.List = []table.Cell{cell}
	}
	texts := []*string{}
	for _, element := range cell.List {
		if element.Type == table.Float32 {
			element.Type = table.Float64
		}
		if element.Type == table.Bool {
			element.Type = table.Int
		}
		if element.Type != table.Null {
			texts = append(texts, new(element.String()))
		} else if list {
			texts = append(texts, nil)
		}
	}
	return texts
}

// asPython lets floats be spelled in either language's way.
var asPython = cmp.Comparer(func(a, b string) bool {
	x, errA := strconv.ParseFloat(a, 64)
	y, errB := strconv.ParseFloat(b, 64)
	return a == b || errA == nil && errB == nil && x == y && strings.ContainsAny(a+b, ".e")
})

func TestValuesAreThoseThatPyarrowReads(t *testing.T) {
	var want map[string]map[string][][]*string
	if err := json.Unmarshal(must(os.ReadFile("testdata/values.json")), &want); err != nil {
		t.Fatal(err)
	}
	for _, name := range variants {
		want[name+".parquet"] = want["none.parquet"]
	}
	for name, columns := range want {
		if diff := cmp.Diff(columns, must(cells(open(name), 0)), asPython); diff != "" {
			t.Errorf("%s (-pyarrow +got):\n%s", name, diff)
		}
	}
}

func TestReadingBeginsAtAnyRow(t *testing.T) {
	for _, name := range []string{"none.parquet", "snappy.parquet", "zstd.parquet"} {
		whole := must(cells(open(name), 0))
		for _, from := range []int64{1, 15, 16, 17, 25, 33, 39} {
			for column, got := range must(cells(open(name), from)) {
				if diff := cmp.Diff(whole[column][from:], got); diff != "" {
					t.Errorf("%s, column %s from row %d:\n%s", name, column, from, diff)
				}
			}
		}
	}
}

func TestCSVWithTheSameContentGivesTheSameTensors(t *testing.T) {
	path := filepath.Join(t.TempDir(), "same.csv")
	content := "int64,bool,float64,decimal,list,fixed_list\n" +
		"-9223372036854775808,True,0.1,-12.34,\"[1, 2, 3]\",[0.5 1.5]\n9223372036854775807,False,,,,[nan 2.]\n,,5e-324,0.05,[],[0.5 1.5]\n"
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	files := open("snappy.parquet")
	encoder, want, err := tabular.Load(t.Context(), files,
		tabular.Hashed("int64", 1000), tabular.Number("int64").As(tensor.Int64).Fill(0), tabular.OneHot("bool"),
		tabular.Numbers("float64", "decimal", "bool").As(tensor.Float64).Fill(-1),
		tabular.Categories("list").Length(11), tabular.Number("fixed_list").FillMean().Standardize())
	if err != nil {
		t.Fatal(err)
	}
	for i, got := range must(encoder.Read(t.Context(), must(tabular.OpenCSV([]string{path})))) {
		first := must(want[i].(*tensor.Tensor).Rows(0, 3))
		if !bytes.Equal(first.Bytes(), got.(*tensor.Tensor).Bytes()) {
			t.Errorf("field %d is %v from CSV, and %v from Parquet", i, got, first)
		}
	}
}

func TestErrorsNameTheColumn(t *testing.T) {
	for want, field := range map[string]tabular.Field{
		`column "timestamp": times`:                      tabular.Number("timestamp"),
		`column "struct": times, structs`:                tabular.Number("struct"),
		`column "nested": times, structs`:                tabular.IDs("nested", 0),
		`row 3, column "int8": the value is missing`:     tabular.Number("int8"),
		`row 1, column "uint64": "18446744073709551615"`: tabular.Number("uint64").As(tensor.Int64),
	} {
		_, _, err := tabular.Load(t.Context(), open("gzip.parquet"), field)
		if !errors.Is(err, tensor.InvalidArgument) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %s", err, want)
		}
	}
}

// readAll reads the columns side by side, and drops their cells.
func readAll(path string) error {
	files, err := parquet.Open([]string{path})
	if err != nil {
		return err
	}
	file := (*table.Set)(files).Files()[0]
	var chosen []int
	for i, column := range file.Columns() {
		if column.Kind != table.Unsupported {
			chosen = append(chosen, i)
		}
	}
	rows := must(file.Open(chosen, table.Position{}))
	for err == nil {
		_, err = rows.Next()
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return errors.Join(err, rows.Close())
}

func TestDamageIsDataLossAndTakesLittleMemory(t *testing.T) {
	random, path := rand.New(rand.NewPCG(1, 2)), filepath.Join(t.TempDir(), "damaged.parquet")
	for _, name := range variants {
		sound, refused := must(os.ReadFile("testdata/"+name+".parquet")), 0
		for trial := range 100 {
			data := bytes.Clone(sound)
			at := 5 + random.IntN(len(data)-5)
			switch trial % 10 {
			case 0:
				data = data[:at]
			case 1, 2, 3:
				copy(data[at:], "\xfe\xff\xff\xff\x07")
			default:
				data[at] = byte(random.Uint32())
			}
			if err := os.WriteFile(path, data, 0o600); err != nil {
				t.Fatal(err)
			}
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			err := readAll(path)
			runtime.ReadMemStats(&after)
			if err != nil {
				refused++
			}
			if err != nil && !errors.Is(err, tensor.DataLoss) && !errors.Is(err, tensor.Unimplemented) || after.TotalAlloc-before.TotalAlloc > 128<<20 {
				t.Errorf("%s, damaged at %d: took %d bytes and gave %v", name, at, after.TotalAlloc-before.TotalAlloc, err)
			}
		}
		if refused < 20 {
			t.Errorf("%s: only %d damaged files were refused", name, refused)
		}
	}
}
