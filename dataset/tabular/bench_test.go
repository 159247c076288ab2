package tabular_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	parquetgo "github.com/parquet-go/parquet-go"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/dataset/parquet"
	"github.com/lockstep/lockstep/dataset/tabular"
)

var csvPath = flag.String("csv", "", "the file for BenchmarkLoad, in place of one that it writes")

// orders writes a file with the columns of bench/load_csv.py.
func orders(b *testing.B, rows int) string {
	random := rand.New(rand.NewPCG(1, 2))
	var text strings.Builder
	text.WriteString("price,score,weight,ratio,age,visits,user,city,device,label\n")
	for range rows {
		fmt.Fprintf(&text, "%.2f,%.6f,%.3f,%v,%d,%d,%d,city%d,device%d,%d\n", 500*random.Float64(), random.NormFloat64(), 90*random.Float64(),
			random.Float64(), random.IntN(90), random.IntN(5000), random.IntN(10_000_000), random.IntN(1000), random.IntN(5), random.IntN(2))
	}
	return write(b, b.TempDir(), "orders.csv", text.String())
}

var ofOrders = []tabular.Field{
	tabular.Numbers("price", "score", "weight", "ratio", "age", "visits").Standardize(),
	tabular.IDs("user", 0), tabular.Categories("city"), tabular.Categories("device"), tabular.Classes("label"),
}

func BenchmarkLoad(b *testing.B) {
	path := *csvPath
	if path == "" {
		path = orders(b, 1_000_000)
	}
	for b.Loop() {
		if _, _, err := tabular.Load(b.Context(), must(tabular.OpenCSV([]string{path})), ofOrders...); err != nil {
			b.Fatal(err)
		}
	}
}

// BenchmarkStream reports the peak of the heap for a stream, and for one ten times as long.
func BenchmarkStream(b *testing.B) {
	for _, rows := range []int{200_000, 2_000_000} {
		b.Run(fmt.Sprint("CSV/", rows, "rows"), func(b *testing.B) {
			benchmarkStream(b, must(tabular.OpenCSV([]string{orders(b, rows)})), rows)
		})
		b.Run(fmt.Sprint("Parquet/", rows, "rows"), func(b *testing.B) {
			benchmarkStream(b, must(parquet.Open([]string{parquetOrders(b, rows)})), rows)
		})
	}
}

func benchmarkStream(b *testing.B, files *tabular.Files, rows int) {
	stream := must(must(tabular.Learn(b.Context(), files, ofOrders...)).Stream(files, 1000, dataset.WithShuffle(1)))
	runtime.GC()
	runtime.GC() // which empties the pools of the Parquet writer
	var stats runtime.MemStats
	var peak uint64
	for b.Loop() {
		for _, err := range stream.Epoch(b.Context(), dataset.Cursor{}) {
			if err != nil {
				b.Fatal(err)
			}
			runtime.ReadMemStats(&stats)
			peak = max(peak, stats.HeapAlloc)
		}
	}
	b.ReportMetric(float64(peak)/(1<<20), "peak-MiB")
	b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*rows), "ns/row")
}

// parquetOrders writes the columns of orders in one row group.
func parquetOrders(b *testing.B, rows int) string {
	type order struct {
		Price, Score, Weight, Ratio float64
		Age, Visits, User, Label    int64
		City, Device                string `parquet:",dict"`
	}
	random := rand.New(rand.NewPCG(1, 2))
	all := make([]order, rows)
	for i := range all {
		all[i] = order{
			500 * random.Float64(), random.NormFloat64(), 90 * random.Float64(), random.Float64(),
			random.Int64N(90), random.Int64N(5000), random.Int64N(10_000_000), random.Int64N(2),
			fmt.Sprint("city", random.IntN(1000)), fmt.Sprint("device", random.IntN(5)),
		}
	}
	path := filepath.Join(b.TempDir(), "orders.parquet")
	if err := parquetgo.WriteFile(path, all, parquetgo.Compression(&parquetgo.Snappy)); err != nil {
		b.Fatal(err)
	}
	return path
}
