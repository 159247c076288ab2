package array

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// An Env is where the arrays of one run of a model are computed. It is not safe for concurrent use.
type Env struct {
	// Scope takes the ops. Without one, only what is known can be computed.
	Scope *ops.Scope

	ctx   context.Context
	room  int64       // for an op on the host, with its operands
	host  *cpu.Device // nil until it is needed
	batch batch
}

// NewEnv returns an environment in which an op on known arrays is computed on the host if it fits in so many bytes.
func NewEnv(ctx context.Context, room int64) *Env { return &Env{ctx: ctx, room: room} }

// Close frees the host's memory. Known arrays outlive it.
func (e *Env) Close() {
	if e.host != nil {
		_ = e.host.Close() // which cannot fail
	}
}

// A failure is the value of a panic that Try turns into an error.
type failure struct{ error }

// Try calls f, and returns why it failed.
func (*Env) Try(f func()) (err error) {
	defer guard.Recover(&err)
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case failure:
			err = cause.error
		default:
			panic(cause)
		}
	}()
	f()
	return nil
}

// Check fails with the error, unless it is nil.
func Check(err error) {
	if err != nil {
		panic(failure{err})
	}
}

// Require fails with InvalidArgument unless the condition holds.
func Require(holds bool, format string, args ...any) {
	if !holds {
		Check(invalid.Argument(format, args...))
	}
}

func must[T any](result T, err error) T {
	Check(err)
	return result
}

// A Func computes on stored values. It may be run on the host, and must have no effect.
type Func func(s *ops.Scope, in []ops.Handle) []ops.Handle

// compute is the one place where ops are issued: on the host if all operands are known, and else on the device.
func (e *Env) compute(f Func, operands ...data) []data {
	if !slices.ContainsFunc(operands, func(d data) bool { return d.known == nil }) {
		results, err := e.onHost(f, operands)
		if !errors.Is(err, tensor.ResourceExhausted) {
			Check(withoutSite(err))
			return results
		}
	}
	var results []data
	for _, h := range f(e.scope(), upload(e.scope(), operands)) {
		Check(cmp.Or(e.Scope.Err(), h.Err()))
		results = append(results, data{handle: h})
	}
	return results
}

// one is compute for a single result.
func (e *Env) one(f func(s *ops.Scope, in []ops.Handle) ops.Handle, operands ...data) data {
	return e.compute(single(f), operands...)[0]
}

func single(f func(s *ops.Scope, in []ops.Handle) ops.Handle) Func {
	return func(s *ops.Scope, in []ops.Handle) []ops.Handle { return []ops.Handle{f(s, in)} }
}

func (e *Env) scope() *ops.Scope {
	Require(e.Scope != nil, "the value cannot be computed ahead of a run")
	return e.Scope
}

func (e *Env) onHost(f Func, operands []data) (results []data, err error) {
	if e.host == nil {
		e.host = cpu.New(0, cpu.WithMemoryLimit(e.room))
	}
	err = ops.Run(e.ctx, e.host, func(s *ops.Scope) error {
		for _, h := range f(s, upload(s, operands)) {
			t, err := h.Read(e.ctx)
			if err != nil {
				return err
			}
			results = append(results, data{known: t})
		}
		return nil
	})
	return results, err
}

// withoutSite drops the device and the line of an op on the host, which is nothing that the user has asked for.
func withoutSite(err error) error {
	if call, ok := errors.AsType[*customdevice.CallError](err); ok {
		return call.Err
	}
	return err
}

func upload(s *ops.Scope, operands []data) []ops.Handle {
	handles := make([]ops.Handle, len(operands))
	for i, d := range operands {
		handles[i] = d.handle
		if d.known != nil {
			handles[i] = ops.Const(s, d.known)
		}
	}
	return handles
}

// OnDevice returns the array as one that is not known, for an op that must not be computed ahead.
func (a Array) OnDevice() Array {
	a.data = data{handle: upload(a.env.scope(), []data{a.data})[0]}
	return a
}
