package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
)

func benchCommand() *cobra.Command {
	benchmarks := []*cobra.Command{
		{Use: "dispatch", Short: "Time one scalar add fanned out to two devices, in a chain of dependent adds", RunE: benchDispatch},
		{Use: "matmul", Short: "Time float32 matrix products on one core", RunE: benchMatMul},
	}
	benchmarks = append(benchmarks, collectiveCommands()...)
	var names []string
	for _, benchmark := range benchmarks {
		benchmark.Args, names = cobra.NoArgs, append(names, benchmark.Use)
	}
	cmd := &cobra.Command{
		Use:   "bench",
		Short: "Measure speed through the public API, and check the results",
		RunE: func(*cobra.Command, []string) error {
			return fmt.Errorf("bench needs one of: %s", strings.Join(names, ", "))
		},
	}
	cmd.AddCommand(benchmarks...)
	return cmd
}

// medianTime calls work an odd number of times.
func medianTime(rounds int, work func() error) (time.Duration, error) {
	times := make([]time.Duration, rounds)
	for round := range times {
		start := time.Now()
		if err := work(); err != nil {
			return 0, err
		}
		times[round] = time.Since(start)
	}
	return median(times), nil
}

func median[T cmp.Ordered](values []T) T { return slices.Sorted(slices.Values(values))[len(values)/2] }
