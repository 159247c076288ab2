package cores

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
)

// Digest returns a value that is the same for processes that run on the same cores, or nil if it cannot tell.
func Digest() []byte {
	// Go lowers GOMAXPROCS to the quota of the process's cgroup.
	hasQuota := runtime.GOMAXPROCS(0) < runtime.NumCPU() && !userHasChosen()
	host, _ := os.Hostname() // a failure leaves it empty
	return digest("/proc", host, hasQuota)
}

// digest uses the host's name only where proc is not Linux's, since each container on a machine has a name of its own.
func digest(proc, host string, hasQuota bool) []byte {
	boot := readOrEmpty(proc, "sys/kernel/random/boot_id")
	switch {
	case boot != "" && hasQuota:
		return hashOf(boot, allowedCores(proc), cgroup(proc))
	case boot != "":
		return hashOf(boot, allowedCores(proc))
	case host != "":
		return hashOf(host)
	}
	return nil
}

func allowedCores(proc string) string {
	for line := range strings.Lines(readOrEmpty(proc, "self/status")) {
		if strings.HasPrefix(line, "Cpus_allowed_list:") {
			return line
		}
	}
	return ""
}

// cgroup includes the namespace, since every container that has its own sees its cgroup as the root.
func cgroup(proc string) string {
	namespace, _ := os.Readlink(filepath.Join(proc, "self/ns/cgroup")) // a kernel without namespaces has none
	return namespace + readOrEmpty(proc, "self/cgroup")
}

func readOrEmpty(folder, name string) string {
	data, _ := os.ReadFile(filepath.Join(folder, name)) // a failure leaves it empty
	return string(data)
}

func hashOf(parts ...string) []byte {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", parts))
	return sum[:]
}
