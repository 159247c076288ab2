package tabular_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/dataset/tabular"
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

func ExampleEncoder_UnmarshalJSON() {
	saved := []byte(`{"version":1,"fields":[{"type":"int64","columns":[{"column":"city","encoding":"categories","vocabulary":["Oslo","Rome"]}]}]}`)
	var encoder tabular.Encoder
	if err := json.Unmarshal(saved, &encoder); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%q\n", encoder.Fields()[0].Names)
	// Output: ["" "Oslo" "Rome"]
}
