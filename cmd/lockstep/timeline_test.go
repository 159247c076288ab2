package main

import (
	"io"
	"maps"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"testing"
	"time"

	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/parallel"
)

func TestATraceShowsEachReplicasOpsAndChangesNoResult(t *testing.T) {
	path := filepath.Join(t.TempDir(), "trace.json")
	plain, _ := trainJSON(t, "--steps", "3", "--replicas", "2")
	traced, _ := trainJSON(t, "--steps", "3", "--replicas", "2", "--trace", path)
	kit.Equal(t, traced.WeightsSHA256, plain.WeightsSHA256)
	tracks := kit.ReadTrace(t, kit.Must(os.ReadFile(path)))
	kit.Equal(t, slices.Sorted(maps.Keys(tracks)), []string{"CPU:0", "CPU:1"})
	meetings := func(track string) []kit.Span {
		return slices.DeleteFunc(tracks[track], func(s kit.Span) bool { return s.Category != "collective" })
	}
	first, second := meetings("CPU:0"), meetings("CPU:1")
	if len(first) < 3 || !slices.EqualFunc(first, second, kit.Span.Overlaps) {
		t.Errorf("the replicas' collectives do not overlap: %v and %v", first, second)
	}
}

func TestAFailedRunStillLeavesItsTrace(t *testing.T) {
	path := filepath.Join(t.TempDir(), "trace.json")
	_, _, status := lockstep(t, "train", "--lr", "1e30", "--batch", "8", "--replicas", "1", "--trace", path)
	kit.Equal(t, []int{status, len(kit.ReadTrace(t, kit.Must(os.ReadFile(path))))}, []int{1, 1})
}

// BenchmarkRecording trains the MLP in turns with and without a logging device on each replica.
func BenchmarkRecording(b *testing.B) {
	defer debug.SetGCPercent(debug.SetGCPercent(gcPercent))
	training, _, err := loadData("")
	kit.OK(b, err)
	var turns [2]func()
	var times [2][]time.Duration
	for i := range turns {
		replicas := cpu.Devices(2)
		for j := range i * len(replicas) {
			replicas[j] = logging.New(replicas[j])
		}
		t := trainer{trainFlags: &trainFlags{batch: 256, steps: 40, rate: 0.01, momentum: 0.9, shuffle: true}, device: kit.Must(parallel.New(replicas))}
		b.Cleanup(func() { kit.OK(b, t.device.Close()) })
		t.network, t.parameters, err = nn.Build(b.Context(), t.device, 0, mlp)
		kit.OK(b, err)
		turns[i] = func() { kit.OK(b, t.fit(b.Context(), training, io.Discard)) }
	}
	for b.Loop() {
		for i, turn := range turns {
			start := time.Now()
			turn()
			times[i] = append(times[i], time.Since(start))
		}
	}
	b.ReportMetric(100*(1-float64(median(times[0]))/float64(median(times[1]))), "%-of-speed-lost")
}
