package cuda

import (
	"bytes"
	"encoding/binary"
	"errors"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"unsafe"

	"github.com/lockstep/lockstep/internal/gpu/backend"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

// mustOpen, allocate and pin return what is released when the test ends.
func mustOpen(t *testing.T, index int, precision Precision) backend.Driver {
	t.Helper()
	d, err := openDriver(index, precision)
	kit.OK(t, err)
	t.Cleanup(func() { kit.OK(t, d.Close()) })
	return d
}

func allocate(t *testing.T, d backend.Driver, size int) backend.Memory {
	m := kit.Must(d.Allocate(size))
	t.Cleanup(func() { d.Free(m) })
	return m
}

func pin(t *testing.T, d backend.Driver, data []byte) []byte {
	pinned := kit.Must(d.Pin(len(data)))
	t.Cleanup(func() { d.Unpin(pinned) })
	copy(pinned, data)
	return pinned
}

func loadArithmetic(d backend.Driver) backend.Kernel {
	return kit.Must(d.Load(kit.Must(d.Compile(arithmetic))))
}

func wait(q backend.Queue) error {
	e, err := q.Mark()
	if err != nil {
		return err
	}
	return e.Wait()
}

func TestCopiesRunInOrderUpToTheEventThatIsWaitedFor(t *testing.T) {
	UseStandIn(t)
	d := mustOpen(t, 1, ownProducts)
	q, other, m := kit.Must(d.NewQueue()), kit.Must(d.NewQueue()), allocate(t, d, 8)
	in, out := pin(t, d, []byte("abcdefgh")), pin(t, d, []byte("........"))
	kit.OK(t, q.Write(m, 0, in))
	kit.OK(t, q.Write(m, 5, in[1:4]))
	kit.OK(t, q.Read(out[1:5], m, 4))
	first := kit.Must(q.Mark())
	kit.OK(t, q.Read(out[6:], m, 0))
	second := kit.Must(q.Mark())

	kit.OK(t, wait(other))
	kit.Equal(t, string(out), "........")
	kit.OK(t, first.Wait())
	kit.Equal(t, string(out), ".ebcd...")
	kit.OK(t, second.Wait())
	kit.Equal(t, string(out), ".ebcd.ab")
}

func TestFreeWaitsForEveryQueue(t *testing.T) {
	UseStandIn(t)
	d := mustOpen(t, 0, ownProducts)
	m, in, out := kit.Must(d.Allocate(2)), pin(t, d, []byte("ab")), pin(t, d, []byte(".."))
	for i := range 2 {
		q := kit.Must(d.NewQueue())
		kit.OK(t, q.Write(m, i, in[i:i+1]))
		kit.OK(t, q.Read(out[i:i+1], m, i))
	}
	d.Free(m)
	kit.Equal(t, string(out), "ab")
}

func TestCloseWaitsForTheQueues(t *testing.T) {
	UseStandIn(t) // which refuses the end of a stream that has work
	d := mustOpen(t, 0, ownProducts)
	empty := kit.Must(d.Compile(`struct Numbers { int n; }; extern "C" __global__ void run(Numbers numbers) {}`))
	kit.OK(t, kit.Must(d.NewQueue()).Launch(kit.Must(d.Load(empty)), 1, 1, nil, make([]byte, 4)))
}

func TestALaunchPassesItsArraysAndThenItsNumbers(t *testing.T) {
	s := UseStandIn(t)
	d := mustOpen(t, 0, ownProducts)
	q, k, a, b := kit.Must(d.NewQueue()), loadArithmetic(d), allocate(t, d, 4), allocate(t, d, 4)
	address := func(m backend.Memory) []byte { return binary.NativeEndian.AppendUint64(nil, uint64(m)) }
	kit.OK(t, q.Launch(k, 1<<31-1, 256, []backend.Memory{a, b}, []byte("twelve bytes")))
	kit.OK(t, q.Launch(k, 3, 32, []backend.Memory{b, a}, []byte("a dozen more")))
	kit.Error(t, q.Launch(k, 1<<32+1, 32, []backend.Memory{a, b}, []byte("twelve bytes")), tensor.InvalidArgument, "groups")
	kit.Equal(t, s.Launches(), []Launch{
		{1<<31 - 1, 256, slices.Concat(address(a), address(b), []byte("twelve bytes"))},
		{3, 32, slices.Concat(address(b), address(a), []byte("a dozen more"))},
	})
}

func TestGoroutinesShareQueuesOnSeveralGPUs(t *testing.T) {
	const goroutines, rounds = 12, 10
	s := UseStandIn(t)
	s.Set("delay", 200)
	done := make(chan struct{})
	var busy, all sync.WaitGroup
	var starts []func()
	for _, index := range []int{0, 1, 1} {
		d := mustOpen(t, index, Float32)
		q, k := kit.Must(d.NewQueue()), loadArithmetic(d)
		for range goroutines / 3 {
			id := byte(len(starts) + 1)
			starts = append(starts, func() {
				for range rounds {
					if err := roundTrip(d, q, k, id); err != nil {
						t.Error(err)
						return
					}
				}
			})
		}
	}
	for range runtime.GOMAXPROCS(0) { // a goroutine that finds the processors taken after a call goes on in another thread
		busy.Go(func() {
			for {
				select {
				case <-done:
					return
				default:
					runtime.Gosched()
				}
			}
		})
	}
	for _, start := range starts {
		all.Go(start)
	}
	all.Wait()
	close(done)
	busy.Wait()

	launches := s.Launches()
	kit.Equal(t, len(launches), goroutines*rounds)
	for _, l := range launches {
		kit.Equal(t, l.Parameters[16:], bytes.Repeat([]byte{byte(l.Groups)}, 12))
	}
}

// roundTrip makes each call that a step makes, and returns the first failure.
func roundTrip(d backend.Driver, q backend.Queue, k backend.Kernel, id byte) error {
	pinned, err := d.Pin(2)
	if err != nil {
		return err
	}
	defer d.Unpin(pinned)
	m, err := d.Allocate(8)
	if err != nil {
		return err
	}
	defer d.Free(m)
	pinned[0] = id
	x := backend.Matrices{Memory: m, Offset: 4, Stride: 1}
	for _, call := range []func() error{
		func() error { return q.Write(m, 0, pinned[:1]) },
		func() error { return q.Launch(k, int(id), 1, []backend.Memory{m, m}, bytes.Repeat([]byte{id}, 12)) },
		func() error {
			return q.(backend.Multiplier).Multiply(backend.Product{A: x, B: x, C: x, Rows: 1, Columns: 1, Depth: 1, Batch: 1})
		},
		func() error { return q.Read(pinned[1:], m, 0) },
		func() error { return wait(q) },
	} {
		if err := call(); err != nil {
			return err
		}
	}
	if pinned[1] != id {
		return errors.New("another byte came back")
	}
	return nil
}

func TestAnotherUsersContextStaysCurrent(t *testing.T) {
	UseStandIn(t)
	cu := kit.Must(loadCUDA())
	theirs := kit.Must(cu.retain(1))
	kit.OK(t, theirs.do(func() error {
		d := kit.Must(openDriver(0, Float32))
		kit.OK(t, roundTrip(d, kit.Must(d.NewQueue()), loadArithmetic(d), 1))
		kit.OK(t, d.Close())
		var current uintptr
		kit.OK(t, cu.CtxPopCurrent.call(uintptr(unsafe.Pointer(&current))))
		kit.Equal(t, current, theirs.handle)
		return cu.CtxPushCurrent.call(current)
	}))
	kit.OK(t, theirs.release())
}

func TestRunningOutOfMemorySpoilsNothing(t *testing.T) {
	UseStandIn(t).Set("memory", 1000)
	d := mustOpen(t, 0, ownProducts)
	allocate(t, d, 600)
	_, err := d.Allocate(600)
	kit.Error(t, err, tensor.ResourceExhausted, "600 bytes on Stand-in 0", "the stand-in's description (CUDA_ERROR_OUT_OF_MEMORY)")
	allocate(t, d, 400)
}

func TestEachFailedCallIsReportedAndLeaksNothing(t *testing.T) {
	s := UseStandIn(t)
	d := mustOpen(t, 0, Float32)
	cubin := kit.Must(d.Compile(arithmetic))
	work := func() error {
		k, err := d.Load(cubin)
		if err != nil {
			return err
		}
		q, err := d.NewQueue()
		if err != nil {
			return err
		}
		return roundTrip(d, q, k, 1)
	}
	for symbol := range strings.FieldsSeq(`cuCtxPushCurrent_v2 cuModuleLoadData cuModuleGetFunction cuStreamCreate cublasCreate_v2
		cublasSetStream_v2 cuMemHostAlloc cuMemAlloc_v2 cuMemcpyHtoDAsync_v2 cuLaunchKernel cublasGemmStridedBatchedEx
		cuMemcpyDtoHAsync_v2 cuEventCreate cuEventRecord cuStreamQuery cuEventSynchronize`) {
		if strings.HasPrefix(symbol, "cublas") {
			s.Fail(symbol, cublasAllocFailed)
		} else {
			s.Fail(symbol, outOfMemory)
		}
		kit.Error(t, work(), tensor.ResourceExhausted, strings.TrimSuffix(symbol, "_v2"))
		kit.OK(t, work())
	}
}

func TestOnlyAStickyErrorAsksForANewProcess(t *testing.T) {
	s := UseStandIn(t)
	d := kit.Must(openDriver(0, Float32))
	q, k := kit.Must(d.NewQueue()), loadArithmetic(d)
	s.Fail("cuLaunchKernel", 701)
	err := roundTrip(d, q, k, 1)
	kit.Error(t, err, tensor.Internal, "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES")
	kit.Equal(t, strings.Contains(err.Error(), "start again"), false)

	x := backend.Matrices{Memory: kit.Must(d.Allocate(4)), Stride: 1}
	s.Set("fault", illegalAddress)
	sticky := func(err error) {
		t.Helper()
		kit.Error(t, err, tensor.Internal, "CUDA_ERROR_ILLEGAL_ADDRESS", "the process must start again")
	}
	sticky(roundTrip(d, q, k, 1))
	sticky(wait(q))
	sticky(q.(backend.Multiplier).Multiply(backend.Product{A: x, B: x, C: x, Rows: 1, Columns: 1, Depth: 1, Batch: 1}))
	d.Free(x.Memory)
	sticky(d.Close())
}

func TestCloseReportsAFailureOfFree(t *testing.T) {
	s := UseStandIn(t)
	d := kit.Must(openDriver(0, ownProducts))
	m := kit.Must(d.Allocate(1))
	s.Fail("cuMemFree_v2", 999)
	d.Free(m)
	d.Free(m)
	kit.Error(t, d.Close(), tensor.Internal, "cuMemFree")
}

func TestTheStandInSeesMisuse(t *testing.T) {
	s := UseStandIn(t)
	d, other := mustOpen(t, 0, ownProducts), mustOpen(t, 1, ownProducts)
	q, k, m, pinned := kit.Must(d.NewQueue()), loadArithmetic(d), allocate(t, d, 4), pin(t, d, make([]byte, 4))
	breaks := func(rule string, err error) {
		t.Helper()
		if violations := s.Violations(); err == nil || !strings.Contains(violations, rule) {
			t.Errorf("the error is %v and the violations are %q, want %q", err, violations, rule)
		}
	}
	breaks("on_device", q.Write(m, 1, pinned))
	breaks("on_device", q.Write(allocate(t, other, 4), 0, pinned))
	breaks("pinned", q.Read(make([]byte, 4), m, 0))
	breaks("size ==", q.Launch(k, 1, 1, []backend.Memory{m, m}, make([]byte, 16)))
	breaks("find(array", q.Launch(k, 1, 1, []backend.Memory{m}, make([]byte, 20)))
	breaks("current()", d.(*driver).cu.MemFree.call(uintptr(m)))
	kit.Equal(t, s.Leaks(), "references: 2\nstreams: 1\nmodules: 1\nallocations: 2\npins: 1\n")
}
