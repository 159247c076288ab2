package main

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
)

func TestCompareFindsWhereTwoRunsPart(t *testing.T) {
	folder := t.TempDir()
	record := func(name string, args ...string) string {
		path := filepath.Join(folder, name)
		trainJSON(t, slices.Concat([]string{"--batch", "8", "--replicas", "2", "--steps", "3", "--digests", path}, args)...)
		return path
	}
	compare := func(wantStatus int, want string, args ...string) {
		t.Helper()
		out, log, status := lockstep(t, append([]string{"compare"}, args...)...)
		if status != wantStatus || !strings.Contains(out+log, want) {
			t.Errorf("compare %v gave %d, %q and %q; want %q", args, status, out, log, want)
		}
	}
	plain, checkpoint := record("plain"), filepath.Join(folder, "run")
	resumed := record("resumed", "--steps", "1", "--checkpoint", checkpoint, "--shard")
	kit.OK(t, os.Truncate(resumed, kit.Must(os.Stat(resumed)).Size()-1)) // its last newline
	compare(0, "agree at all 4 steps", plain, record("resumed", "--checkpoint", checkpoint))
	cosine := record("cosine", "--schedule", "cosine") // whose first rate is the same
	compare(1, "the runs part at step 2, in variable ", plain, cosine)
	compare(1, `{"equal_steps":2,"step":2,"variables":["`, "--json", plain, cosine)
	compare(1, "needs two files", plain)
	compare(1, "absent", plain, filepath.Join(folder, "absent"))
	compare(1, "line 1 has no digests", plain, "main.go")
}

func TestOnlyRankZeroWritesDigests(t *testing.T) {
	t.Parallel()
	alone, ranks := filepath.Join(t.TempDir(), "alone"), filepath.Join(t.TempDir(), "ranks")
	job := byHand(t, 2, "--shard", "--digests", ranks)
	kit.Equal(t, job[0].result(t), inOneProcess(t, "--digests", alone))
	endQuietly(t, 0, job[1])
	out, _, status := lockstep(t, "compare", alone, ranks)
	if status != 0 {
		t.Error(out)
	}
}

func TestDigestsNeedAFileOfTheirOwn(t *testing.T) {
	other := filepath.Join(t.TempDir(), "notes")
	kit.OK(t, os.WriteFile(other, []byte("mine"), 0o600))
	defer func() { kit.Equal(t, string(kit.Must(os.ReadFile(other))), "mine") }()
	for want, args := range map[string][]string{
		"a file of its own": {"--digests", "a", "--out", "./a"},
		"can be written":    {"--digests", t.TempDir()},
		"something else":    {"--digests", other},
		"takes steps":       {"--digests", "a", "--steps", "0"},
	} {
		_, log, status := lockstep(t, append([]string{"train"}, args...)...)
		if status != 1 || !strings.Contains(log, want) {
			t.Errorf("%v gave %d and %q", args, status, log)
		}
	}
}
