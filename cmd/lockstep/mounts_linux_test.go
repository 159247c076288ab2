package main

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
)

// mounted trains in a mount namespace of its own, in which path is mounted on itself. A read-only mount stops root too.
func mounted(t *testing.T, path, options string, args ...string) (output string, err error) {
	const script = `mount --bind "$1" "$1" && mount -o "remount,bind,$2" "$1" && shift 2 && exec "$@"`
	unshare := []string{"--map-root-user", "--mount", "sh", "-c", script, "sh", path, options}
	kit.Need(t, exec.CommandContext(t.Context(), "unshare", append(unshare, "true")...).Run() == nil, "unshare, and the right to make a mount namespace")
	cmd := exec.CommandContext(t.Context(), "unshare", append(append(unshare, os.Args[0], "train", "--json"), args...)...)
	cmd.Env = append(os.Environ(), asCommand+"=1")
	out, err := cmd.CombinedOutput()
	return string(out), err
}

func TestAReadOnlyFolderIsRefusedOnlyIfThereAreStepsToTake(t *testing.T) {
	folder := t.TempDir()
	args := append(sixImages(t), "--checkpoint", folder)
	saved, _ := trainJSON(t, append(args, "--steps", "2")...)
	for _, steps := range []string{"0", "2"} {
		if out, err := mounted(t, folder, "ro", append(args, "--steps", steps)...); err != nil || !strings.Contains(out, saved.WeightsSHA256) {
			t.Errorf("--steps %s gave %v and %q", steps, err, out)
		}
	}
	out, err := mounted(t, folder, "ro", append(args, "--steps", "4")...)
	if err == nil || strings.Count(out, "\n") != 1 || !strings.Contains(out, "read-only") || !strings.Contains(out, folder) {
		t.Errorf("--steps 4 gave %v and %q", err, out)
	}
}

func TestWeightsThatCannotReplaceAMountedFileAreKept(t *testing.T) {
	path := filepath.Join(t.TempDir(), "weights.safetensors")
	kit.OK(t, os.WriteFile(path, []byte("old"), 0o600))
	args := append(sixImages(t), "--steps", "1")
	want, _ := trainJSON(t, args...)
	out, err := mounted(t, path, "rw", append(args, "--out", path)...)
	_, rest, found := strings.Cut(out, `kept in "`)
	if err == nil || !found {
		t.Fatalf("got %v and %q", err, out)
	}
	kept, _, _ := strings.Cut(rest, `"`)
	kit.Equal(t, fmt.Sprintf("%x", sha256.Sum256(kit.Must(os.ReadFile(kept)))), want.WeightsSHA256)
	kit.Equal(t, string(kit.Must(os.ReadFile(path))), "old")
}
