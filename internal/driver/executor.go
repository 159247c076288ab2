package driver

import (
	"context"
	"errors"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/ir"
)

// An Op is one that has been looked up in the catalog, so that nothing beneath has to do that again.
type Op struct {
	customdevice.Op
	Record *catalog.Op // blank for one that a program has registered
}

// An Executor is a device made whole. It sends ops straight to one of ours, and through fallback to any other.
type Executor struct {
	*customdevice.Fallback
	shortcut func(context.Context, *customdevice.Site, *Op, []customdevice.Buffer) ([]customdevice.Buffer, error)
	leaf     bool
}

// NewExecutor wraps d. The caller must free d's buffers through an Executor, since views may share them.
func NewExecutor(d customdevice.Device) (Executor, error) {
	whole, err := customdevice.NewFallback(d)
	if err != nil {
		return Executor{}, err
	}
	ir.AllowSharing(whole)
	return Executor{whole, shortcutsOf(d).Execute, customdevice.Replicas(d) == 1}, nil
}

// Run is [customdevice.Fallback.Execute]. It neither keeps nor changes what site and op point to.
func (e *Executor) Run(ctx context.Context, site *customdevice.Site, op *Op, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	if e.shortcut == nil || op.Record.CrossesDevices() {
		return e.runLongWay(ctx, site, op.Op, operands)
	}
	results, err := e.runShortcut(ctx, site, op, operands)
	switch {
	case err == nil:
		return results, nil
	case errors.Is(err, customdevice.ErrDeclined):
		return e.runLongWay(ctx, site, op.Op, operands)
	}
	return nil, e.Blame(site, op.Name, err)
}

// runLongWay copies the result types, which other steps share: a device that changes them spoils only its own call.
func (e *Executor) runLongWay(ctx context.Context, site *customdevice.Site, op customdevice.Op, operands []customdevice.Buffer) ([]customdevice.Buffer, error) {
	op.Results = slices.Clone(op.Results)
	return e.Execute(ctx, *site, op, operands)
}

func (e *Executor) runShortcut(ctx context.Context, site *customdevice.Site, op *Op, operands []customdevice.Buffer) (_ []customdevice.Buffer, err error) {
	defer guard.Recover(&err)
	return e.shortcut(ctx, site, op, operands)
}

// Blame says which call to the device an error came from, unless something nearer to the cause has done so.
func (e *Executor) Blame(site *customdevice.Site, call string, err error) error {
	if _, explained := errors.AsType[*customdevice.CallError](err); explained {
		return err
	}
	blamed := &customdevice.CallError{Call: call, Device: e.Name(), Line: site.Line, Err: err}
	if e.leaf {
		blamed.Replica, blamed.Replicas = site.Replica, site.Replicas
	}
	return blamed
}
