package variable_test

import (
	"log/slog"
	"os"
	"runtime"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/variable"
)

// withoutLocks has flock fail for the test's goroutine, as it does on some network file systems. The thread ends with it.
func withoutLocks(t *testing.T, errno unix.Errno) {
	runtime.LockOSThread()
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}, // the system call's number
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_FLOCK, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(errno)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	program := &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	kit.OK(t, unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
	_, _, failure := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(program)))
	kit.Need(t, failure == 0, "seccomp")
}

func TestAFileSystemWithoutLocksTakesCheckpointsAfterOneWarning(t *testing.T) {
	for _, errno := range []unix.Errno{unix.ENOLCK, unix.ENOSYS} {
		t.Run(errno.Error(), func(t *testing.T) {
			withoutLocks(t, errno)
			folder, log := t.TempDir(), &strings.Builder{}
			p := newPair(t, kit.CPU(t, 0))
			c := variable.NewCheckpoints(variable.Folder(folder), variable.WithLogger(slog.New(slog.NewTextHandler(log, nil))))
			kit.OK(t, p.save(t, c, 1))
			unlock := kit.Must(c.Lock(t.Context(), p))
			kit.OK(t, p.save(t, c, 2))
			unlock()
			p.restores(t, c, 2)
			kit.Equal(t, []int{strings.Count(log.String(), "cannot be locked"), len(kit.Must(os.ReadDir(folder)))}, []int{1, 2})
		})
	}
}
