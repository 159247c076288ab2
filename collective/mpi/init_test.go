package mpi_test

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"unsafe"

	"github.com/lockstep/lockstep/collective/mpi"
	"github.com/lockstep/lockstep/internal/dynlib"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

var cachesOff = map[string]string{
	"UCX_RCACHE_ENABLE": "n", "UCX_MEM_EVENTS": "n", "OMPI_MCA_mpi_leave_pinned": "0", "FI_MR_CACHE_MAX_COUNT": "0",
	"PSM3_MR_CACHE_MODE": "0", "MV2_USE_LAZY_MEM_UNREGISTER": "0", "MVP_USE_LAZY_MEM_UNREGISTER": "0",
}

// printSettings prints, as JSON, what the C libraries of a running rank say about themselves.
func printSettings() {
	so := kit.Must(dynlib.Open(true, cmp.Or(os.Getenv("LOCKSTEP_MPI"), "libmpi.so.40")))
	settings := map[string]string{}
	for name := range cachesOff {
		settings[name] = dynlib.String(dynlib.Call(so.Address("getenv"), uintptr(unsafe.Pointer(dynlib.CString(name)))))
	}
	level := new(int32)
	dynlib.Call(so.Address("MPI_Query_thread"), uintptr(unsafe.Pointer(level)))
	settings["thread level"] = fmt.Sprint(*level)
	if so.Has("opal_leave_pinned") {
		settings["Open MPI caches"] = fmt.Sprint(*(*int32)(dynlib.Pointer(so.Address("opal_leave_pinned"))) != 0)
	}
	if so.Has("ucs_rcache_create") { // which begins by asking to hear of unmapped memory
		const unmapped = 1 << 17
		status := dynlib.Call(so.Address("ucm_set_event_handler"), unmapped, 0, so.Address("getpid"), 0)
		settings["UCX can cache"] = fmt.Sprint(int8(status) == 0)
	}
	kit.Must(0, json.NewEncoder(os.Stdout).Encode(settings))
}

// oneRank runs a job of one rank, with more variables.
func oneRank(t *testing.T, launch kit.Launcher, environment ...string) *exec.Cmd {
	cmd := launch(t, 1, os.Args[0], asRank, "settings")
	cmd.Env = append(cmd.Env, environment...)
	return cmd
}

func settingsOf(t *testing.T, cmd *exec.Cmd) (settings map[string]string) {
	t.Helper()
	var log strings.Builder
	cmd.Stderr = &log
	out, err := cmd.Output()
	if err != nil || json.Unmarshal(out, &settings) != nil { // UCX complains on standard output
		t.Fatalf("%v:\n%s\n%s", err, out, &log)
	}
	return settings
}

func expectRefusal(t *testing.T, cmd *exec.Cmd, words string) {
	t.Helper()
	out, err := cmd.CombinedOutput()
	if err == nil || !strings.Contains(string(out), words) {
		t.Errorf("got %v, want a failure with %q:\n%s", err, words, out)
	}
}

func TestMPIStartsWithoutRegistrationCachesAndForAnyThread(t *testing.T) {
	t.Parallel()
	onEachMPI(t, func(t *testing.T, launch kit.Launcher) {
		got := settingsOf(t, oneRank(t, launch))
		for name, want := range cachesOff {
			kit.Equal(t, name+"="+got[name], name+"="+want)
		}
		kit.Equal(t, got["Open MPI caches"]+got["UCX can cache"], "false")
		kit.Equal(t, got["thread level"], "3")
	})
}

func TestACacheThatTheUserAsksForIsLeftAlone(t *testing.T) {
	t.Parallel()
	onEachMPI(t, func(t *testing.T, launch kit.Launcher) {
		got := settingsOf(t, oneRank(t, launch, "UCX_RCACHE_ENABLE=y", "OMPI_MCA_opal_leave_pinned=1", "FI_MR_CACHE_MAX_COUNT=7", "MV2_USE_LAZY_MEM_UNREGISTER=no"))
		kit.Equal(t, got["Open MPI caches"]+got["UCX can cache"], "true")
		kit.Equal(t, []string{got["FI_MR_CACHE_MAX_COUNT"], got["MV2_USE_LAZY_MEM_UNREGISTER"], got["MVP_USE_LAZY_MEM_UNREGISTER"]}, []string{"7", "no", "0"})
	})
}

func TestAnMPIMustAllowCallsFromSeveralThreadsInTurn(t *testing.T) {
	t.Parallel()
	upTo := func(level string) *exec.Cmd {
		cmd := oneRank(t, kit.MPIs["Open MPI"])
		cmd.Env = append(cmd.Env, "LOCKSTEP_MPI="+kit.SharedLibrary(t, "testdata/level.c", "-DLEVEL="+level, "-Wl,--no-as-needed", "-l:libmpi.so.40"))
		return cmd
	}
	kit.Equal(t, settingsOf(t, upTo("2"))["thread level"], "2")
	expectRefusal(t, upTo("1"), "only one thread")
}

func TestAMissingLibrarySaysWhatToInstall(t *testing.T) {
	for name := range cachesOff {
		t.Setenv(name, "") // Init sets them, and the ranks of other tests must not inherit that
	}
	_, err := mpi.Init(mpi.WithLibrary(filepath.Join(t.TempDir(), "libmpi.so")))
	kit.Error(t, err, tensor.NotFound, "install Open MPI or MPICH", "LOCKSTEP_MPI")
}

func TestTheStandardBinaryInterfaceIsRefusedByName(t *testing.T) {
	t.Parallel()
	library := filepath.Join(os.Getenv("LOCKSTEP_TEST_MPICH"), "lib/libmpi_abi.so.1")
	expectRefusal(t, oneRank(t, kit.MPIs["MPICH"], "LOCKSTEP_MPI="+library), "binary interface of MPI 5")
}

// withoutLauncher has Open MPI start as a job of one rank.
func withoutLauncher(t *testing.T) []string {
	kit.Program(t, "mpirun.openmpi")
	return []string{"LOCKSTEP_MPI=libmpi.so.40", "OMPI_MCA_btl=self", "OMPI_MCA_ess_singleton_isolated=1", "TMPDIR=" + t.TempDir()}
}

func TestAnotherMPIsLauncherIsNoticed(t *testing.T) {
	t.Parallel()
	// The ranks have a folder each, since Open MPI's that start alone and at once race to make theirs.
	cmd := kit.MPIs["MPICH"](t, 1, os.Args[0], asRank, "tree", ":", "-np", "1", "-env", "TMPDIR", t.TempDir(), os.Args[0], asRank, "tree")
	cmd.Env = append(cmd.Env, withoutLauncher(t)...)
	expectRefusal(t, cmd, "PMI_SIZE says that a launcher started 2 processes, but this MPI sees only one")
}

func TestALauncherThatIsNoMPIsIsNoticed(t *testing.T) {
	t.Parallel()
	for _, variable := range []string{"WORLD_SIZE", "SLURM_STEP_NUM_TASKS"} {
		alone := func(size string) *exec.Cmd {
			cmd := exec.CommandContext(t.Context(), os.Args[0], asRank, "settings")
			cmd.Env = append(append(os.Environ(), withoutLauncher(t)...), variable+"="+size)
			return cmd
		}
		expectRefusal(t, alone("2"), "unset "+variable)
		settingsOf(t, alone("1"))
	}
}

func TestOneRankMayBeLaunchedWithinALargerJob(t *testing.T) {
	t.Parallel()
	onEachMPI(t, func(t *testing.T, launch kit.Launcher) {
		settingsOf(t, oneRank(t, launch, "SLURM_STEP_NUM_TASKS=4", "WORLD_SIZE=2"))
	})
}
