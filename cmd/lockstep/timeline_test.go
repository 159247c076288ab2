package main

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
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
