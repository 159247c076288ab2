package testkit

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	cryptorand "crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"math/big"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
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

// Long reports whether to run the huge and long cases too, as .ci/release does by setting LOCKSTEP_TEST_LONG.
func Long() bool { return os.Getenv("LOCKSTEP_TEST_LONG") != "" }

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
	for deadline := time.Now().Add(5 * time.Minute); !holds(); time.Sleep(time.Millisecond) {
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
	cmd.Env = append(os.Environ(), "LOCKSTEP_MPI="+library, "TMPDIR="+t.TempDir())                       // Open MPI's launchers race over a folder that they share
	cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(os.Interrupt) }, 10*time.Second // so that it ends its ranks
	return cmd
}

// Loopback returns an address to listen on. On Linux its host is a random one of the machine's 16 million, so that no other
// program takes the port when a test frees it, or answers there afterwards.
func Loopback() string {
	if runtime.GOOS != "linux" {
		return "127.0.0.1:0"
	}
	return fmt.Sprintf("127.%d.%d.%d:0", 1+rand.N(254), rand.N(256), 1+rand.N(254))
}

// FreeAddress returns a [Loopback] address with a port, for a program that is yet to listen there. The port is below those
// that systems hand out, or the program's peers, which listen on any port of the same host, could be given it first.
func FreeAddress(t testing.TB) string {
	const lowest, ephemeral = 10000, 32768
	var listener net.Listener
	Eventually(t, "a port is free", func() bool {
		var err error
		listener, err = net.Listen("tcp", fmt.Sprint(strings.TrimSuffix(Loopback(), "0"), lowest+rand.N(ephemeral-lowest)))
		return err == nil
	})
	OK(t, listener.Close())
	return listener.Addr().String()
}

// Certificate writes a new self-signed certificate for the given hosts and its key, and returns their paths.
func Certificate(t testing.TB, hosts ...string) (certificate, key string) {
	return CertificateFor(t, nil, hosts...)
}

// CertificateFor is Certificate for only some usages.
func CertificateFor(t testing.TB, usages []x509.ExtKeyUsage, hosts ...string) (certificate, key string) {
	template := &x509.Certificate{SerialNumber: big.NewInt(1), NotAfter: time.Now().Add(24 * time.Hour), IsCA: true, BasicConstraintsValid: true, ExtKeyUsage: usages}
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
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
