package gpu_test

import (
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/gpu"
	"github.com/lockstep/lockstep/internal/gpu/backend"
)

// A spy is a real driver, which counts its calls and can be made to fail.
type spy struct {
	backend.Driver
	compilations, allocations, reads, launches atomic.Int64

	allocationErr, launchErr, queueErr atomic.Pointer[error]
}

func newSpy(t *testing.T) *spy {
	return &spy{Driver: device(t).(*gpu.Device).Driver()}
}

// Close leaves that to the device whose driver it is.
func (*spy) Close() error { return nil }

func deviceOn(t *testing.T, driver backend.Driver, s gpu.Settings) *gpu.Device {
	s.Name = customdevice.LocalName("GPU", 0)
	return opened(t)(gpu.New(driver, s)).(*gpu.Device)
}

func spied(t *testing.T) (*gpu.Device, *spy) {
	s := newSpy(t)
	return deviceOn(t, s, gpu.Settings{}), s
}

// counted returns by how much a count grows.
func counted(count *atomic.Int64, body func()) int {
	before := count.Load()
	body()
	return int(count.Load() - before)
}

func (s *spy) Compile(source string) ([]byte, error) {
	s.compilations.Add(1)
	return s.Driver.Compile(source)
}

func (s *spy) Allocate(size int) (backend.Memory, error) {
	s.allocations.Add(1)
	if err := s.allocationErr.Load(); err != nil {
		return 0, *err
	}
	return s.Driver.Allocate(size)
}

func (s *spy) NewQueue() (backend.Queue, error) {
	q, err := s.Driver.NewQueue()
	return spyQueue{q, s}, err
}

type spyQueue struct {
	backend.Queue
	spy *spy
}

func (q spyQueue) Launch(k backend.Kernel, groups, threads int, arrays []backend.Memory, numbers []byte) error {
	q.spy.launches.Add(1)
	if err := q.spy.launchErr.Swap(nil); err != nil {
		return *err
	}
	return q.Queue.Launch(k, groups, threads, arrays, numbers)
}

func (q spyQueue) Read(dst []byte, src backend.Memory, offset int) error {
	q.spy.reads.Add(1)
	return q.Queue.Read(dst, src, offset)
}

func (q spyQueue) Mark() (backend.Event, error) {
	event, err := q.Queue.Mark()
	if failure := q.spy.queueErr.Swap(nil); failure != nil {
		return failedEvent{event, *failure}, err
	}
	return event, err
}

type failedEvent struct {
	backend.Event
	err error
}

func (e failedEvent) Wait() error {
	_ = e.Event.Wait() // the failure takes the place of what it returns
	return e.err
}
