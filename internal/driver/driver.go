// Package driver holds what the code on both sides of the device contract shares, and users have no need of.
package driver

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/ir"
)

// IR returns a type as the catalog takes it.
func IR(t customdevice.Type) ir.Type {
	return ir.Type{DType: t.DType, Kind: ir.Kind(t.Kind), Layout: ir.LayoutOf(t)}
}
