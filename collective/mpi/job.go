// Package mpi carries collectives over the system's MPI, which it loads at run time: Open MPI, or MPICH and those that
// share its binary interface. It needs no cgo.
//
//	job, err := mpi.Init()
//	defer job.Finalize(ctx)
//	device, err := parallel.Join(ctx, job.Transport(), cpu.Devices(2))
//
// MPI only moves messages, so results have the same bits as in one process, and every call is checked. If a rank is
// killed, most launchers end the whole job.
package mpi

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"unsafe"

	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/internal/launcher"
	"github.com/lockstep/lockstep/internal/option"
	"github.com/lockstep/lockstep/tensor"
)

// A Job is this process's part in an MPI job. It is safe for concurrent use.
type Job struct {
	// These do not change after Init.
	rank, size int
	path       string
	native     bool
	lib        *library
	finalize   chan chan error // to the goroutine whose thread started MPI

	mu         sync.Mutex   // guards the fields below, and is held for each call into MPI
	sends      []*transfer  // in flight, oldest first
	spares     []*transfer  // for small messages
	open       []*transport // that may have a receive posted
	transports int
	args       [7]uintptr // of a call into MPI
	ended      bool
	status     status // for a call into MPI to write to
	number     int32  // likewise
}

// An Option configures a Job.
type Option func(*settings)

type settings Job // so that no option can be applied to one that is in use

// WithLibrary names the library. The default is that in LOCKSTEP_MPI, or else the first that the loader finds.
func WithLibrary(path string) Option { return func(j *settings) { j.path = path } }

// WithNativeAllReduce leaves sums and products to MPI's own all-reduce, where each process has one member. It may suit
// the network better, but its order of additions is its own, so results depend on the MPI and the placement.
func WithNativeAllReduce() Option { return func(j *settings) { j.native = true } }

var (
	initializing sync.Mutex // guards initialized, and is held throughout Init
	initialized  bool
	errStarted   = tensor.Errorf(tensor.FailedPrecondition, "MPI has been started in this process already; share the first Job")
)

// Init starts MPI, which a process can do only once. Outside a launcher such as mpirun, the job has one rank. It is a
// FailedPrecondition if a launcher has started several processes and MPI sees only this one.
//
// Init turns off the caches of RDMA registrations, which do not notice when Go gives pages back. It does so by setting
// variables in the environment, such as UCX_RCACHE_ENABLE, and leaves alone those that are set.
func Init(options ...Option) (*Job, error) {
	j := &Job{finalize: make(chan chan error)}
	option.Apply((*settings)(j), options)
	initializing.Lock()
	defer initializing.Unlock()
	if initialized {
		return nil, errStarted
	}
	turnOffCaches()
	raiseEagerLimit()
	var err error
	j.lib, err = load(j.path)
	if err != nil {
		return nil, err
	}
	initialized = true
	started := make(chan error)
	go func() {
		runtime.LockOSThread() // MPI must be finalized by the thread that started it
		err := j.start()
		started <- err
		if err == nil {
			done := <-j.finalize
			done <- errors.Join(j.lib.call(j.lib.finalize), j.lib.afterFinalize())
		}
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	return j, nil
}

func (j *Job) start() error {
	l := j.lib
	if err := l.call(l.initialized, uintptr(unsafe.Pointer(&j.number))); err != nil || j.number != 0 {
		return errStarted
	}
	defer dynlib.KeepSignals()()
	// We make one call at a time, but from any thread. For that level Open MPI 4 makes a UCX worker that is bound to one.
	if err := l.call(l.initThread, 0, 0, threadMultiple, uintptr(unsafe.Pointer(&j.number))); err != nil {
		return err
	}
	if j.number < threadSerialized {
		return tensor.Errorf(tensor.FailedPrecondition, "this MPI may be called from only one thread; use a build with MPI_THREAD_SERIALIZED")
	}
	var rank, size int32
	err := errors.Join(l.call(l.setErrhandler, l.world, l.errorsReturn),
		l.call(l.commRank, l.world, uintptr(unsafe.Pointer(&rank))), l.call(l.commSize, l.world, uintptr(unsafe.Pointer(&size))))
	if err != nil {
		return err
	}
	j.rank, j.size = int(rank), int(size)
	// Under a launcher that is not this MPI's, every process would take itself for the whole job.
	launch := launcher.Detect()
	if j.size == 1 && launch.Size > 1 {
		return tensor.Errorf(tensor.FailedPrecondition,
			"%s says that a launcher started %d processes, but this MPI sees only one; start them with mpirun and set LOCKSTEP_MPI to its own libmpi, "+
				"give srun the right --mpi, or unset %[1]s for a job of one rank", launch.Variable, launch.Size)
	}
	return nil
}

// Rank returns this process's index in the job.
func (j *Job) Rank() int { return j.rank }

// Size returns the number of processes.
func (j *Job) Size() int { return j.size }

var errEnded = tensor.Errorf(tensor.FailedPrecondition, "MPI has been finalized")

// Finalize waits for the other ranks to call it, and ends MPI. Close the transports first. If ctx ends before all have
// come, it returns that error, and the launcher will end the job when this process exits.
func (j *Job) Finalize(ctx context.Context) error {
	// A message that nobody takes would hold its sender for good, so the ranks say goodbye, and drop whatever comes before.
	for rank := range j.size {
		err := j.locked(func() error { return j.post(rank, finalizeTag) })
		if errors.Is(err, errEnded) {
			return nil
		}
		if err != nil {
			return err
		}
	}
	if err := j.poll(ctx, j.retireTransports); err != nil {
		return err
	}
	for left := j.size; left > 0; {
		tag, err := j.dropNext(ctx)
		if err != nil {
			return fmt.Errorf("waiting for %d ranks to finish: %w", left, err)
		}
		if tag == finalizeTag {
			left--
		}
	}
	if err := j.poll(ctx, func() (bool, error) { return len(j.sends) == 0, nil }); err != nil {
		return err
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.ended = true
	for _, t := range j.spares {
		t.release()
	}
	done := make(chan error)
	j.finalize <- done
	return <-done
}

// retireTransports is for those that were not closed. It needs the mutex.
func (j *Job) retireTransports() (bool, error) {
	for len(j.open) > 0 {
		done, err := j.open[0].retire()
		if !done {
			return false, err
		}
	}
	return true, nil
}

// dropNext receives any message, and returns its tag.
func (j *Job) dropNext(ctx context.Context) (tag int, _ error) {
	var t *transfer
	err := j.poll(ctx, func() (bool, error) {
		e, found, err := j.probe(j.lib.anySource, anyTag)
		if found {
			tag = e.tag
			t, err = j.beginWith(j.lib.irecv, make([]byte, e.size), e.from, e.tag)
		}
		return found, err
	})
	if err == nil {
		err = j.await(ctx, t)
	}
	if err == nil {
		t.release()
	}
	return tag, err
}
