package remote_test

import (
	"crypto/tls"
	"crypto/x509"
	"io"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/device/remote"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/function"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

func tryConnect(t *testing.T, addresses []string, options ...remote.Option) error {
	cluster, err := remote.Connect(t.Context(), remote.Jobs{"worker": addresses}, options...)
	if err != nil {
		return err
	}
	return cluster.Close()
}

func TestEveryCallNeedsTheToken(t *testing.T) {
	addresses := listen(t, cpu.New(0), remote.WithToken("secret"))
	kit.OK(t, tryConnect(t, addresses, remote.WithToken("secret")))
	kit.Error(t, tryConnect(t, addresses, remote.WithToken("guess")), tensor.Unauthenticated, "LOCKSTEP_TOKEN")
	link := kit.Must(grpc.NewClient(addresses[0], grpc.WithTransportCredentials(insecure.NewCredentials())))
	defer link.Close() //nolint:errcheck // the test is over
	_, err := kit.Must(protocol.NewWorkerClient(link).Exchange(t.Context())).Recv()
	kit.Equal(t, status.Code(err), codes.Unauthenticated)
	_, err = grpc_health_v1.NewHealthClient(link).Check(t.Context(), nil)
	kit.Equal(t, status.Code(err), codes.Unauthenticated)
}

func TestAWorkerOffersTheHealthService(t *testing.T) {
	link := kit.Must(grpc.NewClient(listen(t, cpu.New(0), remote.WithToken(""))[0], grpc.WithTransportCredentials(insecure.NewCredentials())))
	defer link.Close() //nolint:errcheck // the test is over
	kit.Equal(t, kit.Must(grpc_health_v1.NewHealthClient(link).Check(t.Context(), nil)).GetStatus(), grpc_health_v1.HealthCheckResponse_SERVING)
}

func TestAWorkerCanDemandClientCertificates(t *testing.T) {
	certificate, key := kit.Certificate(t, "127.0.0.1")
	pair, trusted := kit.Must(tls.LoadX509KeyPair(certificate, key)), x509.NewCertPool()
	trusted.AddCert(pair.Leaf)
	config := &tls.Config{Certificates: []tls.Certificate{pair}, RootCAs: trusted, ClientCAs: trusted, ClientAuth: tls.RequireAndVerifyClientCert}
	addresses := listen(t, cpu.New(0), remote.WithTLS(config))
	kit.OK(t, tryConnect(t, addresses, remote.WithTLS(config)))
	kit.Error(t, tryConnect(t, addresses, remote.WithTLS(&tls.Config{RootCAs: trusted})), tensor.Unavailable)
	kit.Error(t, tryConnect(t, addresses), tensor.Unavailable)
}

func TestAWorkerKeepsToItsLimitsAndGoesOn(t *testing.T) {
	addresses := listen(t, cpu.New(0), remote.WithMaxClients(1), remote.WithMemoryLimit(8<<20))
	d := task(connect(t, addresses), 0)
	kit.Error(t, tryConnect(t, addresses), tensor.ResourceExhausted, "1 clients")
	large := func(s scope, _ []ops.Handle) []ops.Handle { return []ops.Handle{ops.Sum(s, ops.Iota(s, 1<<30))} }
	for _, body := range []func(scope){
		func(s scope) { ops.Const(s, make([]byte, 9<<20)) },
		func(s scope) { large(s, nil) },
		func(s scope) { function.New("large", large).Call(s) },
	} {
		kit.Error(t, kit.Try(t, d, body), tensor.ResourceExhausted, "limit")
		kit.Run(t, d, func(s scope) { ops.Const(s, make([]byte, 6<<20)) })
	}
}

func TestASlowOpIsNotTakenForALostWorker(t *testing.T) {
	slow := testutil.Inject(cpu.New(0), testutil.AtEvery("Neg"), testutil.Delay(1500*time.Millisecond))
	kit.Run(t, task(connect(t, listen(t, slow), remote.WithTimeout(600*time.Millisecond)), 0), func(s scope) { kit.Is(t, ops.Neg(s, kit.Scalar(s, 1)), float32(-1)) })
}

// A relay counts the bytes that go through it to a worker and back.
type relay struct {
	address string
	bytes   atomic.Int64
}

func (r *relay) Write(data []byte) (int, error) { r.bytes.Add(int64(len(data))); return len(data), nil }

func newRelay(t *testing.T, to string) *relay {
	listener := kit.Must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { kit.OK(t, listener.Close()) })
	r := &relay{address: listener.Addr().String()}
	carry := func(from, to net.Conn) {
		_, _ = io.Copy(io.MultiWriter(r, to), from) // until either side closes
		_ = to.Close()
	}
	go func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			far := kit.Must(net.Dial("tcp", to))
			go carry(near, far)
			go carry(far, near)
		}
	}()
	return r
}

// Each worker's relay carries its session, and the letters that the other workers send it.
func TestAStepsTrafficIsItsGradientsBetweenWorkersAndLittleElse(t *testing.T) {
	const length, steps = 1 << 18, 10
	for _, size := range []int{1, 2, 4, 8} {
		var relays []*relay
		var addresses []string
		for i := range size {
			relays = append(relays, newRelay(t, listen(t, cpu.New(0))[0]))
			addresses = append(addresses, relays[i].address)
		}
		d := kit.Over(t, connect(t, addresses).Replicas(size)...)
		w := kit.Variable(t, d, "w", make([]float32, length))
		step := function.New("step", func(s scope, in []ops.Handle) []ops.Handle {
			for range 100 { // so that sending the graph again would show
				in[0] = ops.Tanh(s, in[0])
			}
			w.AssignSub(s, parallel.AllReduce(s, ops.Mul(s, w.Read(s), in[0]), collective.Sum))
			return in
		})
		var before int64
		for i := range steps + 1 {
			if i == 1 {
				before = relays[0].bytes.Load()
			}
			kit.Run(t, d, func(s scope) { step.Call(s, parallel.Shard(s, make([]float32, size))) })
		}
		got, least := (relays[0].bytes.Load()-before)/steps, int64(2*4*length*(size-1)/size)
		if t.Logf("%d workers: %d bytes a step, of which %d are the sum", size, got, least); got < least || got > least+least/100+1500 {
			t.Errorf("%d workers took %d bytes each", size, got)
		}
	}
}

func TestUploadsThatWaitInAQueueCountEvenOnceFreed(t *testing.T) {
	d := task(connect(t, listen(t, kit.Before(cpu.New(0), "Neg", kit.Block), remote.WithMemoryLimit(8<<20))), 0)
	kit.Error(t, kit.Try(t, d, func(s scope) {
		ops.Neg(s, kit.Scalar(s, 1))
		for range 10 {
			ops.Const(s, make([]byte, 1<<20)).Release()
		}
	}), tensor.ResourceExhausted)
}
