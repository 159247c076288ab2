package testkit

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	cryptorand "crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"math/big"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
)

// Need skips a test for want of something on the machine. Where LOCKSTEP_TEST_ALL is set, as in CI, it fails it.
func Need(t testing.TB, present bool, what string) {
	t.Helper()
	if !present && os.Getenv("LOCKSTEP_TEST_ALL") != "" {
		t.Fatal("LOCKSTEP_TEST_ALL is set, and this needs " + what)
	}
	if !present {
		t.Skip("this needs " + what)
	}
}

// Program returns the path of one that the test needs.
func Program(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	Need(t, err == nil, name+" in PATH")
	return path
}

// Eventually polls for something that another process or a network brings about.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("waited in vain until " + what)
		}
	}
}

// A Launcher returns the command that runs a program on some ranks of an MPI.
type Launcher func(t testing.TB, ranks int, program ...string) *exec.Cmd

// MPIs has a launcher for each MPI that we support.
var MPIs = map[string]Launcher{"Open MPI": openMPI, "MPICH": mpich}

func openMPI(t testing.TB, ranks int, program ...string) *exec.Cmd {
	options := strings.Fields("--allow-run-as-root --oversubscribe --bind-to none --mca btl self,vader --mca oob_tcp_if_include lo -np")
	return launch(t, Program(t, "mpirun.openmpi"), "", slices.Concat(options, []string{strconv.Itoa(ranks)}, program))
}

func mpich(t testing.TB, ranks int, program ...string) *exec.Cmd {
	prefix := os.Getenv("LOCKSTEP_TEST_MPICH")
	Need(t, prefix != "", "the folder that MPICH is installed in, as LOCKSTEP_TEST_MPICH")
	cmd := launch(t, filepath.Join(prefix, "bin/mpiexec"), filepath.Join(prefix, "lib/libmpi.so.12"), slices.Concat([]string{"-iface", "lo", "-np", strconv.Itoa(ranks)}, program))
	cmd.Env = append(cmd.Env, "UCX_TLS=self,sm", "FI_PROVIDER=tcp", "FI_TCP_IFACE=lo")
	return cmd
}

func launch(t testing.TB, launcher, library string, args []string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), launcher, args...)
	cmd.Env = append(os.Environ(), "LOCKSTEP_MPI="+library)
	cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(os.Interrupt) }, 10*time.Second // so that it ends its ranks
	return cmd
}

// Certificate writes a new self-signed certificate for the given IP addresses and its key, and returns their paths.
func Certificate(t testing.TB, addresses ...string) (certificate, key string) {
	template := &x509.Certificate{SerialNumber: big.NewInt(1), NotAfter: time.Now().Add(time.Hour), IsCA: true, BasicConstraintsValid: true}
	for _, address := range addresses {
		template.IPAddresses = append(template.IPAddresses, net.ParseIP(address))
	}
	private := Must(ecdsa.GenerateKey(elliptic.P256(), cryptorand.Reader))
	write := func(kind string, data []byte) string {
		path := filepath.Join(t.TempDir(), "file.pem")
		OK(t, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: data}), 0o600))
		return path
	}
	return write("CERTIFICATE", Must(x509.CreateCertificate(cryptorand.Reader, template, template, private.Public(), private))),
		write("PRIVATE KEY", Must(x509.MarshalPKCS8PrivateKey(private)))
}

// SharedLibrary compiles a C file, and returns the library's path.
func SharedLibrary(t testing.TB, source string, flags ...string) string {
	t.Helper()
	path, usual := filepath.Join(t.TempDir(), "library.so"), strings.Fields("-std=c99 -O2 -Wall -Wextra -Werror -shared -fPIC -o")
	if out, err := exec.CommandContext(t.Context(), Program(t, "cc"), slices.Concat(usual, []string{path, source}, flags)...).CombinedOutput(); err != nil {
		t.Fatalf("%v:\n%s", err, out)
	}
	return path
}
