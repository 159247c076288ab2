package cores

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"testing"
)

// A process is what the system says of one.
type process struct {
	host, boot, cores, cgroup, namespace string
	hasQuota                             bool
}

func (p process) digest(t *testing.T) []byte {
	t.Helper()
	proc := t.TempDir()
	write := func(name, text string) error { return os.WriteFile(filepath.Join(proc, name), []byte(text), 0o600) }
	err := errors.Join(
		os.MkdirAll(filepath.Join(proc, "sys/kernel/random"), 0o700),
		os.MkdirAll(filepath.Join(proc, "self/ns"), 0o700),
		write("sys/kernel/random/boot_id", p.boot),
		write("self/status", "Name:\t"+proc+"\nCpus_allowed_list:\t"+p.cores+"\n"),
		write("self/cgroup", "0::"+p.cgroup+"\n"),
		os.Symlink("cgroup:["+p.namespace+"]", filepath.Join(proc, "self/ns/cgroup")),
	)
	if err != nil {
		t.Fatal(err)
	}
	return digest(proc, p.host, p.hasQuota)
}

func TestOnlyProcessesOnTheSameCoresHaveTheSameDigest(t *testing.T) {
	for name, c := range map[string]struct {
		a, b process
		same bool
	}{
		"two machines of one name":   {process{host: "h", boot: "1"}, process{host: "h", boot: "2"}, false},
		"bound to different cores":   {process{boot: "1", cores: "0-3"}, process{boot: "1", cores: "4-7"}, false},
		"containers without quotas":  {process{host: "a", boot: "1", cgroup: "/a"}, process{host: "b", boot: "1", namespace: "2"}, true},
		"under one quota":            {process{boot: "1", cgroup: "/a", hasQuota: true}, process{boot: "1", cgroup: "/a", hasQuota: true}, true},
		"quotas of their own":        {process{boot: "1", cgroup: "/a", hasQuota: true}, process{boot: "1", cgroup: "/b", hasQuota: true}, false},
		"quotas in their namespaces": {process{boot: "1", namespace: "1", hasQuota: true}, process{boot: "1", namespace: "2", hasQuota: true}, false},
		"one host without Linux":     {process{host: "a"}, process{host: "a"}, true},
		"two hosts without Linux":    {process{host: "a"}, process{host: "b"}, false},
	} {
		if same := bytes.Equal(c.a.digest(t), c.b.digest(t)); same != c.same {
			t.Errorf("%s: the digests are the same: %v, want %v", name, same, c.same)
		}
	}
	if got := (process{}).digest(t); got != nil {
		t.Errorf("a process of which nothing is known has digest %x", got)
	}
}
