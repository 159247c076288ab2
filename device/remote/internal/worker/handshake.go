package worker

import (
	"slices"
	"strings"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/mailbox"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/device/remote/internal/wire"
	"github.com/lockstep/lockstep/internal/arithmetic"
	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/kernel"
)

// handshake answers the hello, and enters the session under its client.
func (s *session) handshake(request *protocol.Request) error {
	hello := request.GetHello()
	if err := wire.CheckHello(hello); err != nil {
		return err
	}
	s.timeout = time.Duration(hello.TimeoutNanos)
	if s.timeout < wire.MinTimeout || s.timeout > wire.MaxTimeout || len(hello.Identity) == 0 || len(hello.Identity) > 64 {
		return invalid.Argument("a hello needs an identity, and a timeout from %v to %v", wire.MinTimeout, wire.MaxTimeout)
	}
	w := s.worker
	w.mu.Lock()
	defer w.mu.Unlock()
	s.client, s.router = string(hello.Identity), mailbox.NewRouter(w.memory)
	if others := w.sessions[s.client]; len(others) > 0 {
		s.router = others[0].router
	}
	w.sessions[s.client] = append(slices.Clip(w.sessions[s.client]), s)
	s.redefines = hello.Redefines
	answer := &protocol.Hello{
		Version: wire.Version, Identity: []byte(w.identity), Ops: wire.OpHashes(),
		Kernels: kernelsOf(w.devices), Arithmetic: arithmetic.Revision, Redefines: true, GroupsByPlace: true,
		Cores: w.cores, CollectiveVersion: ccl.LatestVersion,
	}
	for _, d := range w.devices {
		answer.Devices = append(answer.Devices, d.Name().Short())
	}
	if w.config.EditHello != nil {
		w.config.EditHello(answer)
	}
	s.collectiveVersion = answer.CollectiveVersion
	s.outbox.Put(&protocol.Reply{Ticket: request.Ticket, Hello: answer})
	return nil
}

// unregister undoes the handshake. The client's last session closes the router that they share.
func (s *session) unregister() {
	w := s.worker
	w.mu.Lock()
	defer w.mu.Unlock()
	others := slices.DeleteFunc(slices.Clone(w.sessions[s.client]), func(other *session) bool { return other == s })
	if len(others) > 0 {
		w.sessions[s.client] = others
		return
	}
	delete(w.sessions, s.client)
	s.router.Close()
}

// kernelsOf returns what a worker with the given devices tells its clients.
func kernelsOf(devices []*customdevice.Async) string {
	kernels := kernel.Name()
	for _, d := range devices {
		if named, ok := customdevice.Find[interface{ Kernels() string }](d); ok {
			kernels = named.Kernels()
		} else if d.Name().Type != "CPU" {
			kernels = strings.ToLower(d.Name().Type)
		}
	}
	return kernels
}
