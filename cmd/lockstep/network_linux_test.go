package main

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
)

var networks atomic.Int32 // made so far, by tests that may run at once

// network makes hosts 10.0.0.1 and up as network namespaces, joined by a bridge in the first. It returns their names.
func network(t *testing.T, hosts int) (names []string, ip func(format string, args ...any)) {
	program := kit.Program(t, "ip")
	ip = func(format string, args ...any) {
		if out, err := exec.Command(program, strings.Fields(fmt.Sprintf(format, args...))...).CombinedOutput(); err != nil {
			t.Errorf("ip %s: %s", fmt.Sprintf(format, args...), out)
		}
	}
	number := networks.Add(1)
	for host := range hosts {
		name := fmt.Sprintf("lockstep-%d-%d-%d", os.Getpid(), number, host)
		kit.Need(t, exec.Command(program, "netns", "add", name).Run() == nil, "the right to make network namespaces, as root has")
		t.Cleanup(func() { ip("netns delete %s", name) })
		if names = append(names, name); host == 0 {
			ip("-n %s link add eth up type bridge", name)
		} else {
			ip("-n %s link add port%d up master eth type veth peer name eth netns %s", names[0], host, name)
			ip("-n %s link set eth up", name)
		}
		ip("-n %s address add 10.0.0.%d/24 dev eth", name, host+1)
		ip("-n %s link set lo up", name)
	}
	return names, ip
}

func TestCuttingTheLinkToAWorkerOverTLSChangesNoBit(t *testing.T) {
	kit.SkipIfShort(t) // a stopped worker is as silent
	t.Parallel()
	hosts, ip := network(t, 4)
	certificate, key := kit.Certificate(t, "10.0.0.2", "10.0.0.3", "10.0.0.4")
	secure := []string{"--tls-cert", certificate, "--tls-key", key, "--tls-ca", certificate}
	on := func(host string) []string {
		return []string{"env", "LOCKSTEP_TOKEN=secret", "ip", "netns", "exec", host}
	}
	var addresses []string
	for i, host := range hosts[1:] {
		address, _ := startWorker(t, on(host), append(secure, "--tls-verify-clients", "--listen", fmt.Sprintf("10.0.0.%d:0", i+2))...)
		addresses = append(addresses, address)
	}
	longer := slices.Concat(shortJob, []string{"--steps", "24"})
	cmd := command(t, on(hosts[0]), slices.Concat(longer, secure, silently, []string{"--workers", strings.Join(addresses, ",")})...)
	log := &striker{strike: func() { ip("-n %s link set port2 down", hosts[0]) }}
	cmd.Stderr = struct{ io.Writer }{log}
	out, err := cmd.Output()
	if err != nil || !strings.Contains(log.String(), "moved a replica") || !strings.Contains(log.String(), addresses[1]) {
		t.Fatalf("got %v and %q", err, log)
	}
	want, _, _ := lockstep(t, longer...)
	kit.Equal(t, outcome(t, out), outcome(t, []byte(want)))
}
