package tabular_test

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/text/encoding/unicode"

	"github.com/lockstep/lockstep/dataset/tabular"
	"github.com/lockstep/lockstep/tensor"
)

const clean = "price,city,n\n1.5,Oslo,1\n1234.25,NA,2\n-3,Oslo,3\n"

func utf16(text string) string {
	return must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text))
}

func zipped(text string) string {
	var data bytes.Buffer
	w := gzip.NewWriter(&data)
	_, _ = w.Write([]byte(text))
	_ = w.Close()
	return data.String()
}

var asSaved = map[string]string{
	"clean":              clean,
	"tabs":               strings.ReplaceAll(clean, ",", "\t"),
	"bars":               strings.ReplaceAll(clean, ",", "|"),
	"decimal commas":     strings.NewReplacer(",", ";", ".", ",").Replace(clean),
	"thousands":          "price;city;n\n1,5;Oslo;1\n1.234,25;NA;2\n-3;Oslo;3\n",
	"quoted thousands":   strings.Replace(clean, "1234.25", `"1,234.25"`, 1),
	"sep line":           "sep=:\r\n" + strings.ReplaceAll(clean, ",", ":"),
	"UTF-8 mark":         "\ufeff" + clean,
	"UTF-16":             utf16(clean),
	"CRLF":               strings.ReplaceAll(clean, "\n", "\r\n"),
	"CR":                 strings.ReplaceAll(clean, "\n", "\r"),
	"spaces":             strings.ReplaceAll(clean, ",", " , "),
	"line breaks":        "note,price,city,n\n\"a\nb\",1.5, \"Oslo\",1\n,1234.25,NA,2\n\"\"\"\",-3,Oslo,3",
	"inner quotes":       "note,price,city,n\n5\" pipe,1.5,\"Oslo\" ,1\n,1234.25,NA,2\n,-3,Oslo,3\n",
	"titles":             "Prices, 2024\nExported today,,\n\n" + clean,
	"empty rows":         strings.ReplaceAll(clean, "\n", "\n,,\n\n"),
	"empty columns":      strings.ReplaceAll(clean, "\n", ",,\n"),
	"index":              ",price,city,n\n0,1.5,Oslo,1\n1,1234.25,NA,2\n2,-3,Oslo,3\n",
	"other case":         strings.Replace(clean, "price,city", " PRICE ,City", 1),
	"joined, with marks": "\ufeff" + strings.Replace(clean, "-3", "\ufeff\"price\",city,n\n-3", 1),
	"joined":             strings.Replace(clean, "-3", "price,city,n\n-3", 1),
}

var ofClean = []tabular.Field{tabular.Numbers("price", "n"), tabular.Categories("city")}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	for name, content := range asSaved {
		got, err := load(t, content, nil, ofClean...)
		if want := "[3 2] [1.5 1 1234.25 2 -3 3]; [3] [2 1 2]"; got != want || err != nil {
			t.Errorf("%s: got %s and %v, want %s", name, got, err, want)
		}
	}
}

func TestWhatIsWrongIsNamed(t *testing.T) {
	for content, want := range map[string]string{
		"price;city;n\n1.234;a;1\n":                `data.csv, line 2, column "price": "1.234" could have a decimal mark`,
		"price,city,n\n\"1,234\",a,1\n":            `line 2, column "price": "1,234" could have a decimal mark`,
		"price;city;n\n1,5;a;1\n2.5;b;2\n":         `line 3, column "price": "2.5" has another decimal mark`,
		"price,city,n\n\"1,5\",a,1.234\n":          `line 2, column "n": "1.234" could have a decimal mark`,
		"price,n,city,n\n1,2,a,3\n":                `line 1: columns 2 and 4 are both named "n"`,
		"PRICE,Price,city,n\n1,2,a,3\n":            `has both "PRICE" and "Price"`,
		"cost,city,n\n1,a,3\n":                     `no column "price"; choose from "cost", "city", "n"`,
		clean + "4,Oslo\n":                         `line 5, column "n": the row ends after "Oslo"`,
		clean + "4,Oslo,Norway,4\n":                `line 5: the row has 4 cells for 3 columns`,
		"price,city,n\n1,a,2,3\n1,a,2,3\n":         `line 2: the row has 4 cells for 3 columns`,
		"price,city,n,\n1,a,2,\n1,a,2,see\n":       `line 3: the row has 4 cells for 3 columns`,
		clean + "4,\"Oslo,4\n5,Rome,5\n":           `line 5, column "city": a quote is not closed`,
		clean + "\n4,\"a\nb\",four\n":              `line 7, column "n": "four" is not a number`,
		clean + "0x10,a,1\n":                       `"0x10" is not a number`,
		clean + "1e39,a,1\n":                       `"1e39" is out of range`,
		clean + "N/A,a,1\n":                        `line 5, column "price": "N/A" is missing; fill it in`,
		clean + "1,K\xf6ln,1\n":                    `line 5, column "city": "K\xf6ln" is not UTF-8`,
		"city,price,n\na,1,2\nb,1,2\nTotal,2,4\n":  `line 4: the last row begins with "Total"`,
		"1.5,Oslo,1\n2.5,Rome,2\n":                 `line 1: "1.5,Oslo,1" looks like data`,
		"":                                         "is empty",
		"PK\x03\x04\x14\x00":                       "an Excel workbook",
		"version https://git-lfs.github.com/spec/": "a Git LFS pointer",
	} {
		_, err := load(t, content, nil, ofClean...)
		wantError(t, err, tensor.InvalidArgument, want)
	}
}

func TestOptionsDecide(t *testing.T) {
	for _, c := range []struct {
		content string
		option  tabular.Option
		want    string
	}{
		{"x;y\n1.234;a\n", tabular.WithDecimalMark(','), "[1] [1234]"},
		{"x;y\n1.250;a\n", tabular.WithDecimalMark('.'), "[1] [1.25]"},
		{"x;y\n1.234e3;a\n1'234.500;b\n", nil, "[2] [1234 1234.5]"},
		{"x\n1,5\n2,5\n", tabular.WithSeparator(';'), "[2] [1.5 2.5]"},
		{"made,today\nx,2024\n1,2\n", tabular.WithHeaderLine(2), "[1] [1]"},
		{"1,2\n3,4\n", tabular.WithColumnNames("y", "x"), "[2] [2 4]"},
		{"x,y\n-999,1\n", tabular.WithMissing("-999"), "[1] [7]"},
	} {
		got, err := load(t, c.content, []tabular.Option{c.option}, tabular.Number("x").Fill(7))
		if got != c.want || err != nil {
			t.Errorf("%q: got %s and %v, want %s", c.content, got, err, c.want)
		}
	}
}

func TestDocumentsInQuotesAreNotTakenForRows(t *testing.T) {
	for name, c := range map[string]struct {
		separator, line string
		lines, rows     int
	}{
		"another separator in each line": {",", "x++;\n", 5, 3},
		"a comma in each line":           {"\t", "Well, then\n", 5, 3},
		"cut by the end of the sample":   {"\t", strings.Repeat("word ", 100) + "\n", 500, 5},
	} {
		row := "1" + c.separator + `"` + strings.Repeat(c.line, c.lines) + "\"\n"
		got, err := load(t, "n"+c.separator+"text\n"+strings.Repeat(row, c.rows), nil, tabular.Number("n"))
		if want := fmt.Sprint([]int{c.rows}, slices.Repeat([]int{1}, c.rows)); got != want || err != nil {
			t.Errorf("%s: got %s and %v, want %s", name, got, err, want)
		}
	}
}

func TestEmptyQuotesAreAMissingValueInTheOnlyColumn(t *testing.T) {
	got, err := load(t, "x\n1\n\"\"\n\n3\n", nil, tabular.Number("x").Fill(7))
	if got != "[3] [1 7 3]" || err != nil {
		t.Errorf("got %s and %v", got, err)
	}
}

func TestVocabularies(t *testing.T) {
	for _, c := range []struct {
		content string
		want    []string
	}{
		{"n,x\n1,\"[New York, Rome]\"\n2,[Rome]\n", []string{"New York", "Rome"}},
		{"n,x\n1,\"['a,b' None 'c']\"\n", []string{"a,b", "c"}},
		{"n\tx\n" + strings.Repeat("1\t42\n", 1000) + "1\t42.0\n1\t42,0\n", []string{"42"}},
	} {
		encoder := must(tabular.Learn(t.Context(), must(open(t, c.content)), tabular.OneHot("x")))
		if diff := cmp.Diff(c.want, encoder.Fields()[0].Names); diff != "" {
			t.Errorf("%.40q:\n%s", c.content, diff)
		}
	}
}

func TestWordsInBracketsNeedASeparator(t *testing.T) {
	for _, list := range []string{"[New York]", "[5 stars]", `"[Joe's Bar, Rome]"`} {
		_, err := load(t, "n,x\n1,"+list+"\n", nil, tabular.OneHot("x"))
		wantError(t, err, tensor.InvalidArgument, "one element or several")
	}
}

func TestColumnsHaveKinds(t *testing.T) {
	files := must(open(t, ",n,x,word,flag,ids,none\n0,1,1,a,true,\"[1, 2]\",\n1,NA,2.5,7,FALSE,[],\n2,3,oops,b,true,[3],\n"))
	want := []tabular.Column{
		{Name: "n", Kind: tabular.Integer}, {Name: "x", Kind: tabular.Float}, {Name: "word", Kind: tabular.Text},
		{Name: "flag", Kind: tabular.Integer}, {Name: "ids", Kind: tabular.Integer, List: true}, {Name: "none", Kind: tabular.Float},
	}
	if diff := cmp.Diff(want, files.Columns()); diff != "" {
		t.Error(diff)
	}
}

func TestPathsNameFilesInOrder(t *testing.T) {
	folder := t.TempDir()
	write(t, folder, "b.csv.gz", zipped("y,X\n0,2\n"))
	write(t, folder, "a.tsv", "x\ty\n1\t0\n")
	write(t, folder, "._a.csv", "\x00")
	write(t, folder, "README.md", "words")
	files := must(tabular.OpenCSV([]string{filepath.Join(folder, "*.gz"), folder}))
	_, tensors, err := tabular.Load(t.Context(), files, tabular.Number("x"))
	if got := show(tensors); got != "[3] [2 1 2]" || err != nil {
		t.Errorf("got %s and %v", got, err)
	}
	_, tensors, err = tabular.Load(t.Context(), must(files.Divide(0, 2)), tabular.Number("x"))
	if got := show(tensors); got != "[2] [2 2]" || err != nil {
		t.Errorf("the first half is %s and %v", got, err)
	}
	_, err = files.Divide(0, 4)
	wantError(t, err, tensor.InvalidArgument, "too few")
	_, err = tabular.OpenCSV([]string{filepath.Join(folder, "*.txt")})
	wantError(t, err, tensor.NotFound, "*.txt")
	_, err = tabular.OpenCSV([]string{write(t, folder, "cut.csv.gz", zipped(clean)[:30])})
	wantError(t, err, tensor.DataLoss, "cut.csv.gz")
}

// FuzzCSV checks that any file gives an error with a code, or the same rows whole, streamed and resumed.
func FuzzCSV(f *testing.F) {
	for _, content := range asSaved {
		f.Add(content)
	}
	f.Add("a,b\n\"[1, 2]\",['x' 'y']\n[3 4],[]\n")
	f.Fuzz(func(t *testing.T, content string) {
		files, err := open(t, content)
		if err == nil {
			var fields []tabular.Field
			for _, c := range files.Columns() {
				field := tabular.Number(c.Name).Fill(0)
				if c.Kind == tabular.Text {
					field = tabular.OneHot(c.Name)
				}
				fields = append(fields, field)
			}
			err = checkStream(t, files, fields)
		}
		if err != nil && tensor.CodeOf(err) != tensor.InvalidArgument {
			t.Error(err)
		}
	})
}

func TestALinkedFolderIsNotPassedOverInSilence(t *testing.T) {
	folder, other := t.TempDir(), t.TempDir()
	write(t, folder, "rows.csv", "x\n1\n")
	write(t, other, "rows.csv", "x\n2\n")
	if err := os.Symlink(other, filepath.Join(folder, "more")); err != nil {
		t.Fatal(err)
	}
	_, err := tabular.OpenCSV([]string{folder})
	wantError(t, err, tensor.InvalidArgument, "more is a link to a folder")
	_, tensors, err := tabular.Load(t.Context(), must(tabular.OpenCSV([]string{filepath.Join(folder, "*")})), tabular.Number("x"))
	if got := show(tensors); got != "[2] [2 1]" || err != nil {
		t.Errorf("got %s and %v", got, err)
	}
}
