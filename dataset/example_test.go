package dataset_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"

	"github.com/lockstep/lockstep/dataset"
)

func Example() {
	table, err := dataset.NewTable([]any{[][]float32{{1, 2}, {3, 4}, {5, 6}}, []int{0, 1, 0}}, 2)
	if err != nil {
		panic(err)
	}
	for batch, err := range table.Epoch(context.Background(), dataset.Cursor{}) {
		fmt.Println(batch.Fields, err)
	}
	// Output:
	// [[[1, 2], [3, 4]] [0, 1]] <nil>
	// [[[5, 6]] [0]] <nil>
}

// lineReader gives each line of a text as a string.
type lineReader struct{ *bufio.Scanner }

func (r lineReader) Read(context.Context) ([]any, error) {
	if r.Scan() {
		return []any{r.Text()}, nil
	}
	if err := r.Err(); err != nil {
		return nil, err
	}
	return nil, io.EOF
}

func ExampleWithMap() {
	open := func(context.Context, int) (dataset.Reader, error) {
		return lineReader{bufio.NewScanner(strings.NewReader("to be or not\nto be\n"))}, nil
	}
	tokenize := func(_ context.Context, _ *rand.Rand, values []any) ([]any, error) {
		tokens, err := dataset.HashIDs(strings.Fields(values[0].(string)), 1000)
		return []any{tokens}, err
	}
	stream, err := dataset.NewStream(open, 32, dataset.WithMap(0, tokenize), dataset.WithPadding(0, 0), dataset.WithMask(0))
	if err != nil {
		panic(err)
	}
	for batch, err := range stream.Epoch(context.Background(), dataset.Cursor{}) {
		fmt.Println(batch.Fields[1], err)
	}
	// Output: [[true, true, true, true], [true, true, false, false]] <nil>
}
