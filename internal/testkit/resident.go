package testkit

import (
	"bytes"
	"errors"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
)

// MiB is a mebibyte.
const MiB = 1 << 20

const aloneVariable = "LOCKSTEP_TEST_ALONE"

// Alone runs body in a process of its own, for a test of the process's memory or of what it registers. All that the test does must be in body.
//
// It needs Linux, and skips the test under the race detector, whose own memory is several times the program's.
// It also skips it under -short.
func Alone(t *testing.T, body func()) {
	t.Helper()
	if info, _ := debug.ReadBuildInfo(); runtime.GOOS != "linux" || slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("measuring memory needs Linux, and no race detector")
	}
	SkipIfShort(t)
	if os.Getenv(aloneVariable) != "" {
		body()
		return
	}
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	child := exec.CommandContext(t.Context(), Must(os.Executable()), "-test.v", "-test.run="+pattern)
	// Each thread takes addresses and memory, so the number of cores must not decide the result.
	child.Env = append(os.Environ(), aloneVariable+"=1", "GOMAXPROCS=2", "MALLOC_ARENA_MAX=1", "GOGC=100")
	output, err := child.CombinedOutput()
	if errors.Is(err, syscall.ENOEXEC) {
		t.Skip("under an emulator, the memory would be the emulator's")
	}
	if err != nil || !bytes.Contains(output, []byte("--- PASS: "+t.Name()+" ")) {
		t.Fatalf("the child ended with %v:\n%s", err, output[:min(len(output), 4000)])
	}
	t.Logf("%s", output)
}

// UnderUlimits runs body [Alone] under ulimit -v, and again under ulimit -d, each of which leaves it so many bytes.
func UnderUlimits(t *testing.T, room int, body func(t *testing.T)) {
	for _, counted := range []string{"VmSize", "VmData"} {
		t.Run(counted, func(t *testing.T) {
			Alone(t, func() {
				// Go reserves addresses in large steps from a random start. With one behind it, the room is the same in each run.
				runtime.KeepAlive(make([]byte, 64*MiB))
				runtime.GC()
				OK(t, setUlimit(counted, statusOf(counted)+room))
				body(t)
			})
		})
	}
}

// Resident returns the bytes of the process that are in memory.
func Resident() int { return statusOf("VmRSS") }

// Growth returns by how many bytes at most the process was larger during body than before.
func Growth(body func()) int {
	debug.FreeOSMemory()
	Must(0, os.WriteFile("/proc/self/clear_refs", []byte("5"), 0)) // which resets the peak
	before := Resident()
	body()
	return statusOf("VmHWM") - before
}

// GrowsAtMost checks the [Growth] of the process.
func GrowsAtMost(t testing.TB, bytes int, body func()) {
	t.Helper()
	growth := Growth(body)
	t.Logf("the process grew by %d MiB", growth/MiB)
	if growth > bytes {
		t.Errorf("want at most %d MiB", bytes/MiB)
	}
}

func statusOf(key string) int {
	found := regexp.MustCompile(key + `:\s*(\d+) kB`).FindSubmatch(Must(os.ReadFile("/proc/self/status")))
	return Must(strconv.Atoi(string(found[1]))) << 10
}
