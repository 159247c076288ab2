package tabular_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/dataset/tabular"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/variable"
)

func Example() {
	ctx := context.Background()
	files, err := tabular.OpenCSV([]string{"testdata/customers.csv"})
	if err != nil {
		log.Fatal(err)
	}
	numbers := tabular.Numbers("age", "income").FillMean().Standardize()
	encoder, tensors, err := tabular.Load(ctx, files, tabular.Concat(numbers, tabular.OneHot("city")), tabular.Classes("churn"))
	if err != nil {
		log.Fatal(err)
	}
	batches, err := dataset.NewTable(tensors, 256, dataset.WithShuffle(1))
	if err != nil {
		log.Fatal(err)
	}
	fields := encoder.Fields()
	fmt.Println(batches.Len(), "rows of", fields[0].Shape[0], "features, in the classes", fields[1].Names)
	// Output: 4 rows of 5 features, in the classes [no yes]
}

func ExampleEncoder_Stream() {
	ctx := context.Background()
	files, err := tabular.OpenCSV([]string{"testdata/*.csv"})
	if err != nil {
		log.Fatal(err)
	}
	encoder, err := tabular.Learn(ctx, files, tabular.Categories("pages").Split("|"), tabular.Classes("churn"))
	if err != nil {
		log.Fatal(err)
	}
	batches, err := encoder.Stream(files, 2)
	if err != nil {
		log.Fatal(err)
	}
	for batch, err := range batches.Epoch(ctx, dataset.Cursor{}) {
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println([]int(batch.Fields[0].Shape()))
	}
	// Output:
	// [2 2]
	// [2 3]
}

// An encoder is saved with a model's weights, and later reads a table that needs no labels.
func ExampleEncoder_Select() {
	ctx := context.Background()
	folder, err := os.MkdirTemp("", "model")
	if err != nil {
		log.Fatal(err)
	}
	path := filepath.Join(folder, "model.safetensors")
	files, err := tabular.OpenCSV([]string{"testdata/customers.csv"})
	if err != nil {
		log.Fatal(err)
	}
	encoder, err := tabular.Learn(ctx, files, tabular.OneHot("city"), tabular.Classes("churn"))
	if err != nil {
		log.Fatal(err)
	}
	_, variables, err := nn.Build(ctx, cpu.New(0), 1, func(b *nn.Builder) nn.Layer { return nn.NewDense(b, "out", 3, 2) })
	if err != nil {
		log.Fatal(err)
	}

	saved, err := json.Marshal(encoder)
	if err != nil {
		log.Fatal(err)
	}
	err = variable.SaveWeightsWith(ctx, path, variables, map[string]string{"encoder": string(saved)})
	if err != nil {
		log.Fatal(err)
	}

	metadata, err := variable.ReadMetadata(path)
	if err != nil {
		log.Fatal(err)
	}
	var loaded tabular.Encoder
	if err := json.Unmarshal([]byte(metadata["encoder"]), &loaded); err != nil {
		log.Fatal(err)
	}
	inputs, err := loaded.Select(0)
	if err != nil {
		log.Fatal(err)
	}
	tensors, err := inputs.Read(ctx, files)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(len(tensors), "tensor with a place for each of", inputs.Fields()[0].Names)
	_ = os.RemoveAll(folder)
	// Output: 1 tensor with a place for each of [Bern Oslo Rome]
}
