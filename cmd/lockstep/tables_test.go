package main

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/parquet-go/parquet-go"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/onnx"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

func textFile(t *testing.T, name, text string) string {
	path := filepath.Join(t.TempDir(), name)
	kit.OK(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

type point struct {
	X     float32 `parquet:"x"`
	Y     float32 `parquet:"y"`
	Z     float32 `parquet:"z"`
	Label int64   `parquet:"label"`
}

func pointRows() (rows []point) {
	x, labels, _ := points()
	values := kit.Must(tensor.View[float32](x))
	for i, label := range kit.Must(tensor.View[int64](labels)) {
		rows = append(rows, point{values[3*i], values[3*i+1], values[3*i+2], label})
	}
	return rows
}

func linesOf(rows []point, line func(i int, p point) string) string {
	var text strings.Builder
	for i, p := range rows {
		text.WriteString(line(i, p))
	}
	return text.String()
}

func pointsCSV(rows []point) string {
	return "x,y,z,label\n" + linesOf(rows, func(_ int, p point) string { return fmt.Sprintf("%v,%v,%v,%d\n", p.X, p.Y, p.Z, p.Label) })
}

// weightsAfter trains, and returns the tensors of --out, without its metadata.
func weightsAfter(t *testing.T, job []string, args ...string) named {
	t.Helper()
	out := filepath.Join(t.TempDir(), "weights.safetensors")
	result := trained(t, slices.Concat(job, args), "--out", out)
	kit.Equal(t, result.WeightsSHA256, fmt.Sprintf("%x", sha256.Sum256(kit.Must(os.ReadFile(out)))))
	return readFile(out)
}

func fails(t *testing.T, args []string, words ...string) {
	t.Helper()
	_, log, status := lockstep(t, args...)
	if status != 1 || strings.Contains(log, "tabular.") || slices.ContainsFunc(words, func(w string) bool { return !strings.Contains(log, w) }) {
		t.Errorf("%q ended with %d and %q, and not with %q", args, status, log, words)
	}
}

func TestATableInAnyFormTrainsAsItsArraysDo(t *testing.T) {
	job, rows := append(pointsJob(t), "--shuffle=false"), pointRows()
	want := weightsAfter(t, job)

	parts := t.TempDir()
	kit.OK(t, os.WriteFile(filepath.Join(parts, "part-0.csv"), []byte(pointsCSV(rows[:21])), 0o600))
	kit.OK(t, os.WriteFile(filepath.Join(parts, "part-1.csv"), []byte(pointsCSV(rows[21:])), 0o600))
	inParquet := filepath.Join(t.TempDir(), "points.parquet")
	kit.OK(t, parquet.WriteFile(inParquet, rows))
	untidy := "\ufeffPoints, as measured\r\n\r\nX; Y; Z; Label\r\n" + linesOf(rows, func(_ int, p point) string {
		return strings.ReplaceAll(fmt.Sprintf("%v; %v; %v; %d\r\n;;;\r\n", p.X, p.Y, p.Z, p.Label), ".", ",")
	})
	withNames := linesOf(rows, func(i int, p point) string {
		return fmt.Sprintf("row %d\t%c\t%v\t%v\t%v\n", i, 'a'+p.Label, p.X, p.Y, p.Z)
	})
	lists := "id,label,x\n" + linesOf(rows, func(i int, p point) string { return fmt.Sprintf("%d,%d,\"[%v, %v, %v]\"\n", i, p.Label, p.X, p.Y, p.Z) })
	fromOne := "x,y,z,label\n" + linesOf(rows, func(_ int, p point) string { return fmt.Sprintf("%v,%v,%v,%d\n", p.X, p.Y, p.Z, p.Label+1) })
	for _, data := range [][]string{
		{textFile(t, "points.csv", pointsCSV(rows))},
		{textFile(t, "untidy.CSV", untidy)},
		{textFile(t, "named.tsv", withNames), "--columns", "id,Kind,a,b,c", "--label", "kind", "--ignore", "ID"},
		{textFile(t, "lists.csv", lists)},
		{textFile(t, "from-one.csv", fromOne), "--categories", "label"},
		{inParquet},
		{filepath.Dir(inParquet), "--stream"},
		{parts},
		{filepath.Join(parts, "part-*.csv"), "--stream"},
	} {
		kit.Equal(t, weightsAfter(t, job, slices.Concat([]string{"--validation", data[0], "--data"}, data)...), want)
	}
}

func TestTheHashDependsOnlyOnWhatTheModelNeeds(t *testing.T) {
	job, text := pointsJob(t), pointsCSV(pointRows())
	hash := func(text string, args ...string) string {
		data := textFile(t, "points.csv", text)
		return trained(t, job, append(args, "--data", data, "--validation", data)...).WeightsSHA256
	}
	kit.Equal(t, hash(text), trained(t, job).WeightsSHA256)
	kit.Equal(t, hash(strings.ToUpper(text), "--standardize"), hash(text, "--standardize"))
	kit.Equal(t, hash(strings.Replace(text, "x,y,z", "a,A,z", 1)), hash(text))
}

func TestColumnsThatHaveMovedAreFoundByNameOrWarnedOf(t *testing.T) {
	rows, folder := pointRows(), t.TempDir()
	data := textFile(t, "points.csv", pointsCSV(rows))
	moved := textFile(t, "moved.csv", "z,label,y,x\n"+linesOf(rows, func(_ int, p point) string {
		return fmt.Sprintf("%v,%d,%v,%v\n", p.Z, p.Label, p.Y, p.X)
	}))
	job := append(pointsJob(t), "--data", data, "--validation", data)
	plain, scaled, checkpoints := filepath.Join(folder, "plain"), filepath.Join(folder, "scaled"), filepath.Join(folder, "checkpoints")
	trained(t, job, "--out", plain, "--checkpoint", checkpoints)
	trained(t, job, "--out", scaled, "--standardize")
	checkpoint := kit.Must(filepath.Glob(filepath.Join(checkpoints, "*.safetensors")))[0]
	for weights, namesColumns := range map[string]bool{plain: false, scaled: true, checkpoint: true} {
		got, log := trainJSON(t, slices.Concat(job, []string{"--init", weights, "--data", moved})...)
		kit.Equal(t, strings.Contains(log, "in the order of training"), !namesColumns)
		kit.Equal(t, got.WeightsSHA256 == trained(t, job, "--init", weights).WeightsSHA256, namesColumns)
	}
}

func TestAStreamedTableResumes(t *testing.T) {
	data := textFile(t, "points.csv", pointsCSV(pointRows()))
	job := append(pointsJob(t), "--data", data, "--validation", data, "--stream", "--shuffle-window", "20", "--standardize")
	folder := t.TempDir()
	trained(t, job, "--checkpoint", folder, "--steps", "2")
	kit.Equal(t, trained(t, job, "--checkpoint", folder), trained(t, job))
	fails(t, slices.Concat([]string{"train"}, job, []string{"--checkpoint", folder, "--standardize=false"}), `the encoding was "--standardize"`)
	kit.OK(t, os.WriteFile(data, []byte(pointsCSV(pointRows()[1:])), 0o600))
	fails(t, slices.Concat([]string{"train"}, job, []string{"--checkpoint", folder}), "--data was")
}

// shopModel takes a price, a city, a user and some tags, and gives one logit. Its other outputs are its inputs.
func shopModel(t *testing.T) string {
	type layers struct{ price, city, user, tags nn.Layer }
	m, variables, err := nn.Build(t.Context(), cpu.New(0), 1, func(b *nn.Builder) layers {
		return layers{nn.NewDense(b, "price", 1, 1), nn.NewEmbeddingBag(b, "city", 4, 1), nn.NewEmbeddingBag(b, "user", 50, 1), nn.NewEmbeddingBag(b, "tags", 5, 1)}
	})
	kit.OK(t, err)
	path := filepath.Join(t.TempDir(), "shop.onnx")
	kit.OK(t, onnx.Export(t.Context(), path, onnx.Program{
		Forward: func(s *ops.Scope, in []ops.Handle) []ops.Handle {
			outputs := []ops.Handle{ops.Add(s, ops.Add(s, m.price.Forward(s, in[0]), m.city.Forward(s, in[1])), ops.Add(s, m.user.Forward(s, in[2]), m.tags.Forward(s, in[3])))}
			for _, x := range in {
				outputs = append(outputs, ops.Cast(s, x, tensor.Float64))
			}
			return outputs
		},
		Variables: variables, Outputs: []string{"logit", "its price", "its city", "its user", "its tags"},
		Inputs: []onnx.Value{
			{Name: "price", DType: tensor.Float32, Shape: tensor.Shape{-1, 1}}, {Name: "city", DType: tensor.Int32, Shape: tensor.Shape{-1, 1}},
			{Name: "user", DType: tensor.Int64, Shape: tensor.Shape{-1, 1}}, {Name: "tags", DType: tensor.Int64, Shape: tensor.Shape{-1, 3}},
		},
	}))
	return path
}

const shopRows = `note,Bought,User,City,Price,Tags
a,yes,ann,Oslo,1,new|red
b,no,bob,Bern,5,old
c,yes,cy,Oslo,1,
d,no,dee,Rome,5,red|old|new
e,no,eve,,,old
`

func TestWhatIsLearnedFromATableIsSavedWithTheModel(t *testing.T) {
	model, data, folder := shopModel(t), textFile(t, "shop.csv", shopRows), t.TempDir()
	common := []string{"--loss", "binary-cross-entropy", "--replicas", "2", "--metrics", "auc", "--validation", data}
	job := append(slices.Clone(common), "--model", model, "--data", data, "--label", "bought", "--standardize", "--missing", "mean",
		"--hash", "user=50", "--list-separator", "|", "--steps", "30", "--lr", "0.5", "--sparse", "--checkpoint", folder)
	asModel, asWeights := filepath.Join(t.TempDir(), "trained.onnx"), filepath.Join(t.TempDir(), "trained.safetensors")
	want := trained(t, job, "--out", asModel)
	trained(t, job, "--out", asWeights)
	kit.Equal(t, []float64{*want.TestAccuracy, want.TestMetrics["auc"]}, []float64{1, 1})

	unseen := textFile(t, "new.csv", "tags;price;city;user\nred|blue;7;Rome;ann\nold;;Paris;zed\n")
	outputs, _ := runModel(t, "--model", asModel, "--data", unseen, "--batch", "1")
	users := kit.Must(dataset.HashIDs([]string{"ann", "zed"}, 50))
	for name, rows := range map[string][][]float64{
		"its price": {{2}, {0}}, "its city": {{3}, {0}}, "its user": {{float64(users[0])}, {float64(users[1])}}, "its tags": {{3, 0, 0}, {2, 0, 0}},
	} {
		kit.Equal(t, outputs[name], kit.Must(tensor.From(rows)))
	}

	for _, from := range [][]string{{"--model", asModel}, {"--model", model, "--init", asWeights}, {"--model", model, "--checkpoint", folder}} {
		got := trained(t, common, append(from, "--steps", "0")...)
		kit.Equal(t, []any{got.TestLoss, got.WeightsSHA256}, []any{want.TestLoss, want.WeightsSHA256})
	}

	more := textFile(t, "more.csv", "bought,user,city,price,tags\nyes,al,Graz,3,new\nno,bo,Rome,4,old\n")
	encoderAfter := func(args ...string) (encoder, log string) {
		_, log = trainJSON(t, slices.Concat([]string{"--model", asModel, "--loss", "binary-cross-entropy", "--data", more, "--steps", "1", "--out", asWeights}, args)...)
		return kit.Must(variable.ReadMetadata(asWeights))[encoderKey], log
	}
	kept, log := encoderAfter("--standardize")
	kit.Equal(t, []bool{strings.Contains(kept, "Oslo"), strings.Contains(log, "pass --relearn"), json.Valid([]byte(kept))}, []bool{true, true, true})
	relearned, _ := encoderAfter("--relearn", "--label", "bought", "--list-separator", "|")
	kit.Equal(t, []bool{strings.Contains(relearned, "Oslo"), strings.Contains(relearned, "Graz")}, []bool{false, true})

	fails(t, []string{"train", "--model", asModel, "--data", more, "--label", "price"}, `targets are column "bought"`, "--relearn")
	fails(t, []string{"run", "--model", model, "--data", more, "--out", asWeights}, "only training data or a saved encoding can give")
}

func TestAColumnOfTextIsOneHotInAFloatInput(t *testing.T) {
	data := textFile(t, "data.csv", "size,colour,label\n0.5,red,0\n2,blue,1\n")
	x := kit.Must(tensor.From([][]float32{{0.5, 0, 1}, {2, 1, 0}}))
	job := []string{"--model", modelFile(t), "--steps", "2"}
	kit.Equal(t, weightsAfter(t, job, "--data", data), weightsAfter(t, job, "--data", dataFile(t, named{"x": x, "label": kit.Must(tensor.From([]int{0, 1}))})))
}

func TestRunTakesATableOfNumbersForAnyModel(t *testing.T) {
	model := modelFile(t)
	x, _, _ := points()
	want, _ := runModel(t, "--model", model, "--data", dataFile(t, named{"x": x}))
	got, _ := runModel(t, "--model", model, "--data", textFile(t, "points.csv", pointsCSV(pointRows())))
	kit.Equal(t, got, want)
}

func TestATableThatDoesNotFitIsExplained(t *testing.T) {
	model := modelFile(t)
	for _, c := range []struct {
		text        string
		args, words []string
	}{
		{"a,b,c,label\n1,2,3,0\n1,,3,1\n", nil, []string{"line 3", `"b"`, "--missing mean"}},
		{"a,b,c,label\n1,2,3,0\n1,,3,1\n", []string{"--stream"}, []string{"line 3", `"b"`, "--missing mean"}},
		{"a,b,c,label\n1,2,3,0\n4,5,6,1\n7,8,9,0\n1,two,3,1\n", nil, []string{"line 5", `"b"`, `"two"`, "--missing-words"}},
		{"a;b;c;label\n1,234;2;3;0\n", nil, []string{"line 2", "--decimal-mark"}},
		{"1,2,3,0\n4,5,6,1\n", nil, []string{"--columns"}},
		{"a,b,c,kind\n1,2,3,0\n", nil, []string{"--label", `"kind"`}},
		{"id,a,b,c,label\n7,1,2,3,0\n", nil, []string{"give 4 values", "--ignore"}},
		{"id,a,b,c,label\n7,1,2,3,0\n", []string{"--ignore", "key"}, []string{"--ignore", `"key"`}},
		{"a,b,c,label\nu,2,3,0\nv,2,3,0\n", nil, []string{"a column of text gives one for each", `column "a" has the 2 categories ["u" "v"]`}},
		{"a,b,c,label\n1,2,3,0.5\n", nil, []string{"--loss squared-error"}},
		{"a,b,c,label\n1,2,3,0\n1,2,3,\n", []string{"--missing", "mean"}, []string{"line 3", "needs its target"}},
		{"a,b,c,label\n1,2,3,yes\n", []string{"--loss", "squared-error"}, []string{"--loss cross-entropy"}},
		{"a,b,c,label\n1,2,3,0\n", []string{"--loss", "squared-error"}, []string{"lockstep: --loss squared-error: for each"}},
		{"a,b,c,label\n1,2,3,0\n", []string{"--model", "mlp"}, []string{"give --model an ONNX file"}},
		{"a,b,c,label\n1,2,3,0\n", []string{"--metrics", "auc,f1"}, []string{`is "auc,f1"`}},
		{"a,b,c,label\n,2,3,0\n", []string{"--missing", "mean"}, []string{"leave it out with --ignore"}},
		{"a,b,c,label\n1,2,3,0\n", []string{"--columns", "a,b,c,label", "--header-line", "1"}, []string{"either --header-line or --columns"}},
		{"PAR1\x15", nil, []string{"end its name with .parquet"}},
		{"a,b,c,label\n1,2,3,3\n", nil, []string{"outside 0 to 2", "--categories"}},
		{"a,b,c,label\n1,2,3,p\n1,2,3,q\n1,2,3,r\n1,2,3,R\n", nil, []string{`4 classes ["R" "p" "q" "r"]`, "the model gives 3"}},
		{"a,b,c,label\n1,2,3,p\n1,2,3,q\n1,2,3,r\n", []string{"--loss", "binary-cross-entropy"}, []string{"takes two"}},
		{"a,b,c,label\n1,2,3,0\n", []string{"--hash", "a=9"}, []string{"ids need an input of integers"}},
		{"a,b,c,label\n", nil, []string{"no rows"}},
		{"a,b,c,label\n", []string{"--standardize", "--stream"}, []string{"no rows"}},
		{"a,b,label\n", nil, []string{"no rows"}},
		{"a,b,c,label\n1,2,3,0\n", []string{"--init", t.TempDir()}, []string{"with --checkpoint"}},
		{"label\n0\n", nil, []string{"no column is left"}},
		{"a,b,c,label\n1,2,3,0\n", []string{"--augment", "flip"}, []string{"only for a folder of images"}},
		{"a,b,c,label\n1,2,3,0\n", []string{"--missing", "median"}, []string{"mean or a number"}},
		{"a,b,c,label\n1,2,3,0\n", []string{"--shuffle-window", "5"}, []string{"come with --stream"}},
		{"a,b,c,label\n1,2,3,0\n", []string{"--standardize", "--validation", pointsJob(t)[3]}, []string{"does not apply"}},
	} {
		fails(t, slices.Concat([]string{"train", "--model", model, "--steps", "1", "--data", textFile(t, "data.csv", c.text)}, c.args), c.words...)
	}
	shop := []string{"train", "--model", shopModel(t), "--data", textFile(t, "shop.csv", shopRows), "--label", "bought", "--loss", "binary-cross-entropy", "--missing", "0"}
	fails(t, append(shop, "--list-separator", "|", "--hash", "user=5000"), `5000 for ["user"]`, "--hash COLUMN=ROWS")
	fails(t, []string{"train", "--standardize"}, "only for CSV files or Parquet files")
	fails(t, []string{"train", "--model", shopModel(t), "--data", textFile(t, "data.csv", "price,label\n1,0\n")}, `input "city" needs a column`)
}
