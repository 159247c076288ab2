package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/collective"
	kit "github.com/lockstep/lockstep/internal/testkit"
)

var withData = []string{"allreduce", "reduce", "reducescatter", "broadcast", "allgather", "gather", "scatter", "alltoall", "permute", "sendrecv"}

// unevenSweep has lengths of 1, 19 and 361 elements, which no group of 2 to 18 divides.
var unevenSweep = strings.Fields("bench collectives --json --min-bytes 4 --max-bytes 2K --factor 19 --iterations 1")

// unevenTrials returns what trialsIn should find in the output of unevenSweep.
func unevenTrials(counts ...int) (trials []string) {
	for _, name := range withData {
		for _, members := range counts {
			for _, bytes := range []int{4, 76, 1444} {
				trials = append(trials, fmt.Sprint(name, " ", members, bytes))
			}
		}
	}
	for _, members := range counts {
		trials = append(trials, fmt.Sprint("barrier ", members, 0))
	}
	return trials
}

func trialsIn(t *testing.T, out string) (trials []string) {
	t.Helper()
	for line := range strings.Lines(out) {
		var row collectiveRow
		kit.OK(t, json.Unmarshal([]byte(line), &row))
		trials = append(trials, fmt.Sprint(row.Collective, " ", row.Members, row.Bytes))
	}
	return trials
}

func benchOutput(t *testing.T, args ...string) string {
	t.Helper()
	out, log, status := lockstep(t, args...)
	if status != 0 || log != "" {
		t.Fatalf("%v gave status %d and %q", args, status, log)
	}
	return out
}

func asFloat32(n int) float32 { return float32(n) }

func TestBenchRunsEveryCollectiveOverSizesAndMembers(t *testing.T) {
	out := benchOutput(t, slices.Concat(unevenSweep, []string{"--members", "1,2,5"})...)
	kit.Equal(t, trialsIn(t, out), unevenTrials(1, 2, 5))
}

func TestBenchHasACommandForEachCollective(t *testing.T) {
	for _, name := range withData {
		out := benchOutput(t, "bench", name, "--json", "-b", "1k", "-e", "1KiB", "-n", "1")
		kit.Equal(t, trialsIn(t, out), []string{name + " 2 1024"})
	}
	kit.Equal(t, trialsIn(t, benchOutput(t, "bench", "barrier", "--json", "-n", "1")), []string{"barrier 2 0"})
}

// Seven members' sums wrap in 8 bits, and are rounded in bfloat16.
func TestBenchTakesEachElementType(t *testing.T) {
	for dtype := range sweepsByType {
		out := benchOutput(t, "bench", "collectives", "--json", "--dtype", dtype, "-b", "2K", "-e", "2K", "-n", "1", "--members", "7")
		kit.Equal(t, strings.Count(out, fmt.Sprintf(`"bytes":2048,"dtype":%q`, dtype)), len(withData))
	}
}

func TestBenchAllReduceKeepsWhatScriptsRelyOn(t *testing.T) {
	var flags collectiveFlags
	var got [][3]int
	for _, trial := range planTrials(sweep{flags: &flags, names: []string{"allreduce"}, counts: []int{2}}, asFloat32) {
		got = append(got, [3]int{trial.bytes(), trialRounds, trial.iterations})
	}
	kit.Equal(t, got, [][3]int{{4, 9, 2000}, {4 << 10, 9, 2000}, {64 << 10, 9, 2000}, {1 << 20, 9, 100}, {16 << 20, 9, 3}, {64 << 20, 9, 3}})

	var row map[string]any
	kit.OK(t, json.Unmarshal([]byte(benchOutput(t, "bench", "allreduce", "--json", "-e", "4", "-n", "1")), &row))
	kit.Equal(t, strings.Join(slices.Sorted(maps.Keys(row)), " "), "algbw busbw bytes collective dtype iterations members memcpy_ns ns_per_op peer")
	kit.Equal(t, []any{row["peer"], row["bytes"], row["members"], row["dtype"]}, []any{"lockstep", 4.0, 2.0, "float32"})
}

func TestBenchSizesGrowByTheFactorInWholeElements(t *testing.T) {
	for _, c := range []struct {
		flags collectiveFlags
		want  []int
	}{
		{collectiveFlags{maxBytes: 40}, []int{1, 2, 4, 8}},
		{collectiveFlags{maxBytes: 1}, []int{1}},
		{collectiveFlags{minBytes: 1, maxBytes: 27, factor: 3}, []int{1, 3, 7}},
		{collectiveFlags{minBytes: 32 << 20}, []int{8 << 20, 16 << 20}},
		{collectiveFlags{minBytes: 1 << 30}, []int{1 << 28}},
		{collectiveFlags{factor: 4096}, []int{1, 1 << 12, 1 << 24}},
	} {
		kit.Equal(t, c.flags.lengths(4), c.want)
	}
}

func TestBenchSizesTakeUnitsInAnyCase(t *testing.T) {
	for text, want := range map[string]byteSize{
		"8": 8, "8B": 8, "4k": 4 << 10, "4KB": 4 << 10, "1M": 1 << 20, "1mib": 1 << 20, "1Mi": 1 << 20, "1.5 MiB": 3 << 19, "0.25g": 1 << 28,
	} {
		var got byteSize
		kit.OK(t, got.Set(text))
		kit.Equal(t, got, want)
	}
}

func TestBenchBandwidthsAreThoseOfNCCLTests(t *testing.T) {
	got := map[string][2]float64{}
	for _, bench := range collectiveBenches[float32]() {
		if !bench.noData {
			row := trial[float32]{collectiveBench: bench, members: 4, length: 2000}.row(1000)
			got[bench.name] = [2]float64{row.AlgBW, row.BusBW}
		}
	}
	kit.Equal(t, got, map[string][2]float64{
		"allreduce":     {8, 12},
		"reducescatter": {8, 6}, "allgather": {8, 6}, "gather": {8, 6}, "scatter": {8, 6}, "alltoall": {8, 6},
		"reduce": {8, 8}, "broadcast": {8, 8}, "permute": {8, 8}, "sendrecv": {8, 8},
	})
}

func TestBenchSizeIsThatOfTheWholeArray(t *testing.T) {
	got := map[string][2]int{}
	for _, bench := range collectiveBenches[float32]() {
		if !bench.noData {
			l := layout{rank: 0, members: 4, length: 12}
			got[bench.name] = [2]int{bench.input(l), lengthOf(bench.output(l))}
		}
	}
	kit.Equal(t, got, map[string][2]int{
		"allreduce": {12, 12}, "reduce": {12, 12}, "alltoall": {12, 12}, "permute": {12, 12}, "sendrecv": {12, 12},
		"reducescatter": {12, 3}, "scatter": {12, 3}, "allgather": {3, 12}, "gather": {3, 12}, "broadcast": {12, 0},
	})
}

func TestBenchNoticesAWrongResult(t *testing.T) {
	const members = 3
	type call = func(context.Context, *operands[float32]) ([]float32, error)
	faults := map[string]func(call) call{
		"the last element is off": func(right call) call {
			return func(ctx context.Context, o *operands[float32]) ([]float32, error) {
				result, err := right(ctx, o)
				if len(result) > 0 {
					result[len(result)-1]++
				}
				return result, err
			}
		},
		"the result is short": func(right call) call {
			return func(ctx context.Context, o *operands[float32]) ([]float32, error) {
				result, err := right(ctx, o)
				return result[:len(result)/2], err
			}
		},
		"each member sends another's input": func(right call) call {
			return func(ctx context.Context, o *operands[float32]) ([]float32, error) {
				pattern[float32](asFloat32).fill(o.src, layout{rank: o.rank + 1})
				return right(ctx, o)
			}
		},
		"only the first call writes": func(right call) call {
			var called [members]bool // each member has its own
			return func(ctx context.Context, o *operands[float32]) ([]float32, error) {
				if called[o.rank] {
					return o.dst, nil
				}
				called[o.rank] = true
				return right(ctx, o)
			}
		},
	}
	for fault, spoil := range faults {
		for _, bench := range collectiveBenches[float32]() {
			if bench.noData {
				continue
			}
			bench.call = spoil(bench.call)
			spoilt := trial[float32]{bench, asFloat32, members, 1000, 1}
			err := collective.Run(t.Context(), members, func(ctx context.Context, c *collective.Comm) error {
				_, err := spoilt.measure(ctx, c)
				if err == nil {
					return errors.New("got a row")
				}
				return err
			})
			if !strings.Contains(err.Error(), "the result") {
				t.Errorf("%s, when %s: %v", bench.name, fault, err)
			}
		}
	}
}

func TestBenchPrintsAnAlignedTable(t *testing.T) {
	row := collectiveRow{Collective: "reducescatter", Members: 4, Bytes: 1 << 20, DType: "bfloat16", NsPerOp: 262144, AlgBW: 4, BusBW: 3}
	kit.Equal(t, []string{row.header(), row.String()}, []string{
		"collective    members        bytes     type       time(us)  algbw(GB/s)  busbw(GB/s)",
		"reducescatter       4      1048576 bfloat16        262.144        4.000        3.000",
	})
	lines := slices.Collect(strings.Lines(benchOutput(t, "bench", "allreduce", "-e", "8", "-n", "1")))
	if len(lines) != 3 || !strings.HasSuffix(lines[0], "copy(us)\n") || len(lines[1]) != len(lines[0]) {
		t.Errorf("got %q", lines)
	}
}

func TestBenchRefusesBadValuesInOneClearLine(t *testing.T) {
	for args, want := range map[string]string{
		"--min-bytes 4X":                 "such as 4096, 4K",
		"--min-bytes=-4":                 "such as 4096, 4K",
		"--min-bytes 0":                  "at least 1 byte",
		"--max-bytes 99999999999T":       "give a smaller size",
		"--max-bytes 1000T":              "smaller sizes or fewer members",
		"--min-bytes 1T --members 1024":  "smaller sizes or fewer members",
		"--min-bytes 2K --max-bytes 1K":  "at least --min-bytes, which is 2048",
		"--factor 1":                     "at least 2",
		"--iterations 0":                 "at least 1",
		"--members 2,0":                  "counts of at least 1",
		"--members 2,many":               "such as 2,4,8",
		"--members 100000":               "at most 1024 in one process",
		"--dtype bool":                   "must be bfloat16, float16",
		"--members 2 --join-timeout 10s": "given with --tcp",
	} {
		out, log, status := lockstep(t, strings.Fields("bench collectives "+args)...)
		if status != 1 || out != "" || strings.Count(log, "\n") != 1 || !strings.Contains(log, want) {
			t.Errorf("%s gave status %d, output %q and error %q; want %q", args, status, out, log, want)
		}
	}
}
