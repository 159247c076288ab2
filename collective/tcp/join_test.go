package tcp

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

func TestWithoutALauncherTheJobHasOneRank(t *testing.T) {
	alone := kit.Must(Join(t.Context(), nil))
	kit.Equal(t, []int{alone.Rank(), alone.Size()}, []int{0, 1})
	kit.OK(t, alone.Close())
}

func TestBadSettingsAreRefusedBeforeAnyPortIsOpened(t *testing.T) {
	const far = "rank0.invalid:1"
	own := certified(t)
	for want, options := range map[string][]Option{
		"size is 0":             {WithRendezvous(far, 0, 0)},
		"rank is 2":             {WithRendezvous(far, 2, 2)},
		`"a", but must be HOST`: {WithRendezvous("a", 0, 2)},
		`"a:0", but must be`:    {WithRendezvous("a:0", 0, 2)},
		`":1", but must be`:     {WithRendezvous(":1", 0, 2)},
		"timeout is 0s":         {WithTimeout(0)},
		"ranks is -1s":          {WithJoinTimeout(-time.Second)},
		"name has 257 bytes":    {WithJob(strings.Repeat("a", 257))},
		"token has 5 bytes":     {WithToken("short")},
		"no certificate":        {WithTLS(&tls.Config{})},
	} {
		_, err := configure(append([]Option{WithRendezvous(far, 0, 2)}, options...))
		kit.Error(t, err, tensor.InvalidArgument, want)
	}
	for _, config := range []*tls.Config{nil, {Certificates: own.Certificates}, {Certificates: own.Certificates, ClientAuth: tls.RequireAndVerifyClientCert}} {
		_, err := configure([]Option{WithRendezvous(far, 0, 2), WithToken(map[bool]string{true: "short"}[config != nil]), WithTLS(config)})
		kit.Error(t, err, tensor.PermissionDenied, "not a loopback address", "LOCKSTEP_TOKEN")
	}
	_, err := Join(nil) //nolint:staticcheck // that is the point
	kit.Error(t, err, tensor.InvalidArgument, "context")
}

func TestAMissingRankIsNamedToAll(t *testing.T) {
	t.Parallel()
	address := kit.FreeAddress(t)
	leader := start(t, address, 0, 4)
	dial(t, address)
	_, err := start(t, address, 2, 4, withOptions(WithJoinTimeout(5*time.Second)))() // enough to reach rank 0 on a slow machine
	kit.Error(t, err, tensor.DeadlineExceeded, "ranks 1, 3 of 4 did not join")
	_, err = leader()
	kit.Error(t, err, tensor.DeadlineExceeded, "ranks 1, 3 of 4 did not join")
}

func TestAMissingRank0IsNamed(t *testing.T) {
	_, err := start(t, kit.FreeAddress(t), 1, 2, withOptions(WithJoinTimeout(50*time.Millisecond)))()
	kit.Error(t, err, tensor.DeadlineExceeded, "rank 0 did not let rank 1 join within 50ms")
}

func TestJoinEndsWithItsContext(t *testing.T) {
	for rank := range 2 {
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(10*time.Millisecond, cancel)
		_, err := Join(ctx, WithRendezvous(kit.FreeAddress(t), rank, 2))
		kit.Error(t, err, context.Canceled, "stopped waiting")
	}
}

func TestAProcessThatDoesNotBelongIsRefusedAndTheJobGoesOn(t *testing.T) {
	address := kit.FreeAddress(t)
	ours, theirs := certified(t, hostIn(address)), certified(t, hostIn(address))
	untrusted := &tls.Config{Certificates: theirs.Certificates, RootCAs: ours.RootCAs}
	misnamed := ours.Clone()
	misnamed.ServerName = "other.example"
	token := withOptions(WithToken("short"))
	for _, c := range []struct {
		job, stranger setup
		code          tensor.Code
		words         string
	}{
		{token, func(c *config) { token(c); c.Job = "other" }, tensor.FailedPrecondition, `job "other"`},
		{token, func(c *config) { token(c); c.Attempt = "other" }, tensor.FailedPrecondition, `attempt "other"`},
		{token, func(c *config) { token(c); c.Instance = "other" }, tensor.FailedPrecondition, "another attempt"},
		{token, func(c *config) { token(c); c.Size = 3 }, tensor.FailedPrecondition, "size is 3 for the caller, and 2"},
		{token, func(c *config) { token(c); c.Timeout = time.Hour }, tensor.FailedPrecondition, "timeout is 1h0m0s"},
		{token, withOptions(), tensor.Unauthenticated, "different tokens"},
		{withOptions(), token, tensor.Unauthenticated, "different tokens"},
		{token, asIfOffLoopback(longToken), tensor.FailedPrecondition, "uses plain TCP"},
		{asIfOffLoopback(longToken), withOptions(WithToken(longToken)), tensor.FailedPrecondition, "uses TLS"},
		{asIfOffLoopback(longToken), asIfOffLoopback(longToken + "!"), tensor.Unauthenticated, "different tokens"},
		{withOptions(WithTLS(ours)), withOptions(WithTLS(theirs)), tensor.Unauthenticated, "unknown authority"},
		{withOptions(WithTLS(ours)), withOptions(WithTLS(untrusted)), tensor.Unauthenticated, "remote error"},
		{withOptions(WithTLS(ours)), withOptions(WithTLS(misnamed)), tensor.Unauthenticated, "other.example"},
		{withOptions(WithTLS(ours)), withOptions(WithTLS(ours), WithToken("short")), tensor.Unauthenticated, "different tokens"},
	} {
		t.Run(c.words, func(t *testing.T) {
			leader := start(t, address, 0, 2, c.job)
			_, err := start(t, address, 1, 2, c.stranger)()
			kit.Error(t, err, c.code, "rank 1 cannot join rank 0 at "+address, c.words)
			passOne(t, kit.Must(start(t, address, 1, 2, c.job)()), kit.Must(leader()))
		})
	}
}

func TestADuplicateRankIsNamed(t *testing.T) {
	address := kit.FreeAddress(t)
	all := joinAll(t, address, 2)
	_, err := start(t, address, 1, 2)()
	kit.Error(t, err, tensor.AlreadyExists, "rank 1 has joined already")
	_, err = start(t, address, 0, 2)()
	kit.Error(t, err, tensor.Unavailable, "rank 0 cannot listen", "no other process has its rank")
	passOne(t, all[1], all[0])
}

func (t *transport) lastMishap() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.mishap
}

func TestARankThatIsRestartedFirstWaitsForTheNextAttempt(t *testing.T) {
	address := kit.FreeAddress(t)
	old := joinAll(t, address, 2)
	old[1].kill()
	expectGone(t, old[0], 1)
	_, _, err := old[0].call(t.Context(), address, "", hello{From: old[1].identity})
	kit.Error(t, err, tensor.Unavailable, "that rank 1 has left")
	restarted := start(t, address, 1, 2)
	kit.OK(t, old[0].Close())
	passOne(t, kit.Must(start(t, address, 0, 2)()), kit.Must(restarted()))
}

// dial calls an address as soon as something listens there.
func dial(t *testing.T, address string) (conn net.Conn) {
	kit.Eventually(t, "rank 0 listens", func() bool {
		conn, _ = net.Dial("tcp", address)
		return conn != nil
	})
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func TestStrangersNeitherFillARankNorKeepOneOut(t *testing.T) {
	address := kit.FreeAddress(t)
	leader := start(t, address, 0, 2)
	first := dial(t, address)
	for range maxStrangers + 2 {
		dial(t, address)
	}
	_, err := first.Read(make([]byte, 1))
	kit.Error(t, err, io.EOF)
	talker := dial(t, address)
	kit.Must(talker.Write([]byte("GET / HTTP/1.1\r\n\r\n")))
	answer, _ := io.ReadAll(talker) // it may be reset
	kit.Equal(t, string(answer), "")
	passOne(t, kit.Must(start(t, address, 1, 2)()), kit.Must(leader()))
	kit.Eventually(t, "the refusal is noted", func() bool { return kit.Must(leader()).lastMishap() != nil })
	kit.Error(t, kit.Must(leader()).lastMishap(), errUnreadable, "refused a call")
}

func TestAStrangerThatSaysNothingIsDropped(t *testing.T) {
	address := kit.FreeAddress(t)
	start(t, address, 0, 2, withOptions(WithTimeout(20*time.Millisecond)))
	_, err := dial(t, address).Read(make([]byte, 1))
	kit.Equal(t, isNetworkError(err), true)
}

func TestAnotherReleaseOrProgramAtTheAddressIsNamed(t *testing.T) {
	for answer, want := range map[string]failure{
		magic + "\x02" + strings.Repeat("\x00", 1+nonceSize): {tensor.FailedPrecondition, "version 2 of the protocol"},
		"SSH-2.0-Some\r\n": {tensor.DataLoss, "not lockstep's protocol"},
	} {
		listener := kit.Must(net.Listen("tcp", kit.Loopback()))
		wait := start(t, listener.Addr().String(), 1, 2)
		conn := kit.Must(listener.Accept())
		kit.Must(conn.Write([]byte(answer)))
		_, err := wait()
		kit.Error(t, err, want.Code, want.Text)
		kit.OK(t, conn.Close())
		kit.OK(t, listener.Close())
	}
}
