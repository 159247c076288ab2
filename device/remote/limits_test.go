package remote_test

import (
	"context"
	"crypto/tls"
	"sync"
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
)

func tryConnect(t *testing.T, addresses []string, options ...remote.Option) error {
	cluster, err := remote.Connect(t.Context(), remote.Jobs{"worker": addresses}, patiently(options)...)
	if err != nil {
		return err
	}
	return cluster.Close()
}

func TestEveryCallNeedsTheToken(t *testing.T) {
	t.Parallel()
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
	t.Parallel()
	link := kit.Must(grpc.NewClient(listen(t, cpu.New(0), remote.WithToken(""))[0], grpc.WithTransportCredentials(insecure.NewCredentials())))
	defer link.Close() //nolint:errcheck // the test is over
	kit.Equal(t, kit.Must(grpc_health_v1.NewHealthClient(link).Check(t.Context(), nil)).GetStatus(), grpc_health_v1.HealthCheckResponse_SERVING)
}

func TestAWorkerCanDemandClientCertificates(t *testing.T) {
	t.Parallel()
	config := trusting(kit.Certificate(t, "127.0.0.1"))
	addresses := listen(t, cpu.New(0), remote.WithTLS(config))
	kit.OK(t, tryConnect(t, addresses, remote.WithTLS(config)))
	kit.Error(t, tryConnect(t, addresses, remote.WithTLS(&tls.Config{RootCAs: config.RootCAs})), tensor.Unavailable)
	kit.Error(t, tryConnect(t, addresses), tensor.Unavailable)
}

func TestAWorkerKeepsToItsLimitsAndGoesOn(t *testing.T) {
	t.Parallel()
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

func TestUploadsThatWaitInAQueueCountEvenOnceFreed(t *testing.T) {
	t.Parallel()
	d := task(connect(t, listen(t, kit.Before(cpu.New(0), "Neg", kit.Block), remote.WithMemoryLimit(8<<20))), 0)
	kit.Error(t, kit.Try(t, d, func(s scope) {
		ops.Neg(s, kit.Scalar(s, 1))
		for range 10 {
			ops.Const(s, make([]byte, 1<<20)).Release()
		}
	}), tensor.ResourceExhausted)
}

func TestStepsBeyondTheLimitOfLanesFailAlone(t *testing.T) {
	t.Parallel()
	const replicas, fitting = 8, 128
	negated := make(chan struct{}, replicas*(fitting+2))
	served := kit.Before(cpu.New(0), "Neg", func(context.Context) error { negated <- struct{}{}; return nil })
	d := kit.Over(t, connect(t, listen(t, served, remote.WithMemoryLimit(4<<30))).Replicas(replicas)...)
	v := kit.Variable(t, d, "v", float32(7))
	var open sync.WaitGroup
	leave, cancel := context.WithCancel(t.Context())
	defer open.Wait()
	defer cancel()
	for range fitting {
		open.Go(func() {
			kit.Equal(t, kit.Try(t, d, func(s scope) { ops.Neg(s, v.Read(s)); <-leave.Done() }), nil)
		})
		for range replicas {
			<-negated
		}
	}
	for range 2 {
		kit.Error(t, kit.Try(t, d, func(s scope) { v.Assign(s, ops.Neg(s, v.Read(s))) }), tensor.ResourceExhausted, "fewer steps")
	}
	cancel()
	open.Wait()
	kit.Run(t, d, func(s scope) { kit.Is(t, v.Read(s), float32(7)) })
}

func TestLettersThatFindNoRoomFailTheirStepAlone(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *network) {
		// The worker has room for the lane and three such values, and the client's part comes when it holds them all.
		const length = 900 << 10 / 4
		entered := make(chan struct{})
		served := kit.Before(cpu.New(0), "AllReduce", func(context.Context) error { entered <- struct{}{}; return nil })
		local := kit.Before(kit.CPU(t, 0), "AllReduce", func(context.Context) error { <-entered; return nil })
		cluster := n.connect([]*host{n.serve("a", served, remote.WithMemoryLimit(4<<20))})
		kept, d := keep(t, task(cluster, 0), kit.M), kit.Over(t, task(cluster, 0), local)
		kit.Error(t, kit.Try(t, d, func(s scope) {
			_, _ = parallel.AllReduce(s, parallel.Vary(s, ops.Const(s, make([]float32, length))), collective.Sum).Read(t.Context())
		}), tensor.ResourceExhausted, "member 1", "limit")
		kit.Is(t, kept, kit.M)
		kit.OK(t, sumOfIndices(t, d, 2))
	})
}

func TestAStepThatStaysOpenHoldsNothingOfLaterOnes(t *testing.T) {
	onNetwork(t, func(t *testing.T, n *network) {
		a := n.start("a")
		d := kit.Over(t, n.connect([]*host{a, n.start("b")}).Replicas(4)...)
		heldAfter := func(steps int) int64 {
			for range steps {
				kit.OK(t, sumOfIndices(t, d, 4))
				time.Sleep(time.Minute) // in which the client's last frees arrive
			}
			return a.worker.MemoryInUse()
		}
		kit.Run(t, d, func(s scope) {
			kit.Scalar(s, 1)
			kit.Equal(t, heldAfter(1), heldAfter(10))
		})
	})
}
