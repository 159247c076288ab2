// Package driver holds what the code on both sides of the device contract shares, and users have no need of.
package driver

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/ir"
)

// IR returns a type as the catalog takes it.
func IR(t customdevice.Type) ir.Type {
	return ir.Type{DType: t.DType, Kind: ir.Kind(t.Kind), Layout: ir.LayoutOf(t)}
}

// KernelSite returns a site as the catalog's kernels take it.
func KernelSite(s *customdevice.Site) ir.Site {
	return ir.Site{Replica: s.Replica, Replicas: s.Replicas, Group: s.Group, Index: s.Index, Line: s.Line, Signature: s.Signature}
}

// PassesOn reports whether each result of a collective is its operand. A worker leaves it to the kernel to refuse results
// of the wrong size.
func PassesOn(record *catalog.Op, site *customdevice.Site, operands []customdevice.Buffer, results []customdevice.Type) bool {
	return record.IsViewAt(KernelSite(site)) && slices.EqualFunc(operands, results, func(b customdevice.Buffer, t customdevice.Type) bool {
		return b.Type().DType == t.DType && b.Type().Len(1) == t.Len(1)
	})
}
