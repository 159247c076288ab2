package customdevice_test

import (
	"context"
	"maps"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

func TestEveryCallRunsOnTheThreadThatOpenedTheDevice(t *testing.T) {
	// Without the race detector's complaint, these plain maps also show that the calls never overlap.
	threads, methods := map[int]bool{}, map[string]bool{}
	note := func(method string) { threads[syscall.Gettid()], methods[method] = true, true }
	d := kit.Must(customdevice.OnOneThread(func() (customdevice.Device, error) {
		note("open")
		return &closer{customdevice.Intercept(kit.CPU(t, 0), func(ctx context.Context, c call, next next) (buffers, error) {
			runtime.Gosched()
			note(c.Method.String())
			return next(ctx, c)
		}), func() { note("Close") }}, nil
	}))
	pd := kit.Must(parallel.New([]customdevice.Device{d, d}))
	var users sync.WaitGroup
	for range 4 {
		users.Go(func() {
			kit.Run(t, pd, func(s *ops.Scope) { kit.Is(t, parallel.Sum(s, parallel.Shard(s, kit.M)), float32(10)) })
		})
	}
	users.Wait()
	kit.OK(t, pd.Close())
	kit.Equal(t, len(threads), 1)
	kit.Equal(t, slices.Sorted(maps.Keys(methods)), []string{"Close", "Download", "Execute", "Free", "Upload", "Wait", "open"})
	kit.Error(t, kit.Try(t, d, func(s *ops.Scope) { ops.Iota(s, 1) }), tensor.FailedPrecondition, "closed")
}

type closer struct {
	customdevice.Device
	onClose func()
}

func (c *closer) Close() error {
	c.onClose()
	return c.Device.Close()
}

func TestAThreadThatFailsGivesErrorsAndLeavesNothing(t *testing.T) {
	for words, open := range map[string]func() (customdevice.Device, error){
		"no driver":    func() (customdevice.Device, error) { return nil, tensor.Errorf(tensor.NotFound, "no driver") },
		"panic":        func() (customdevice.Device, error) { panic("no") },
		"is nil":       func() (customdevice.Device, error) { return nil, nil },
		"each of them": func() (customdevice.Device, error) { return parallel.New(cpu.Devices(1)) },
	} {
		_, err := customdevice.OnOneThread(open)
		kit.Error(t, err, tensor.CodeOf(err), words)
	}
	d := kit.Must(customdevice.OnOneThread(func() (customdevice.Device, error) {
		return kit.Before(kit.CPU(t, 0), "Iota", func(context.Context) error { runtime.Goexit(); return nil }), nil
	}))
	kit.Error(t, kit.Try(t, d, func(s *ops.Scope) { ops.Iota(s, 1) }), tensor.CodeOf(tensor.FailedPrecondition), "thread")
	kit.OK(t, d.Close())
}
