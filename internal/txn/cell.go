// Package txn keeps the versions of variables. A step is a transaction over all of them: it reads one snapshot, and its
// assignments take effect together or not at all.
package txn

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/tensor"
)

// A Cell holds the versions of one variable.
type Cell struct {
	Name    string
	Type    customdevice.Type
	Sharded bool // as all its values are
	Frozen  bool // a weight that training never changes, so that a job need not keep copies of it; set by its maker

	// history.mu guards these.
	versions  []version // oldest first, and never none
	undecided int       // prepared transactions that assign it
}

// NewCell returns a cell whose first value is a handle that s keeps. Nobody else may see the cell until the step has
// succeeded.
func NewCell(s *step.Scope, name string, first step.Handle) *Cell {
	c := &Cell{Name: name, Type: first.Type(), Sharded: first.Sharded(), versions: []version{{value: first}}}
	step.Attach[transaction](s).created = &Use{cell: c, assigned: first}
	return c
}

// Destroy frees the cell's value, once the steps that are reading it have ended.
func (c *Cell) Destroy() { history.destroy(c) }

func (c *Cell) latest() version { return c.versions[len(c.versions)-1] }

func (c *Cell) errDestroyed() error {
	return tensor.Errorf(tensor.FailedPrecondition, "variable %q has been destroyed; make a new one", c.Name)
}

// A Ref is embedded in the public type of a variable, to whose methods it adds none.
type Ref struct{ cell *Cell }

// RefTo returns a reference to c.
func RefTo(c *Cell) Ref { return Ref{c} }

func (r Ref) embedded() *Cell { return r.cell }

// CellOf returns the cell of a variable.
func CellOf(v interface{ embedded() *Cell }) *Cell { return v.embedded() }
