package sharded

import (
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/shard"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
)

// ToHolders joins all replicas' indices into a mirrored table, and their rows. If the device shards the table, each replica gets
// only those that it holds, with -1 and zeros in the places of the others.
func ToHolders(s *ops.Scope, table customdevice.Type, indices, rows ops.Handle) (allIndices, allRows ops.Handle) {
	areOwn := indices.Type().Kind == customdevice.PerDevice && rows.Type().Kind == customdevice.PerDevice // or else AllGather says why not
	if !(*step.Scope)(s).Shards(table) || !areOwn {
		return ops.Apply(s, "AllGather", nil, indices), ops.Apply(s, "AllGather", nil, rows)
	}
	counts := make([]int, customdevice.Replicas(s.Device()))
	for replica := range counts {
		counts[replica] = indices.Type().ShapeOn(replica).Len()
	}
	attrs := customdevice.Attrs{"rows": shard.Rows(table.Shape(), len(counts)), "counts": counts}
	sent := ops.ApplyN(s, 2, catalog.Own("SendRows"), attrs, indices, rows)
	return sent[0], sent[1]
}

// MarkHeld records that each replica's indices name only rows of the table that it holds, as those from [ToHolders] do.
// The handle must be new.
func MarkHeld(s *ops.Scope, table customdevice.Type, indices ops.Handle) {
	if (*step.Scope)(s).Shards(table) {
		step.Handle(indices).MarkHeld(shard.Rows(table.Shape(), customdevice.Replicas(s.Device())))
	}
}

// Holds reports whether a table is sharded, and each replica's indices are known to name only its own rows of it.
func Holds(table, indices ops.Handle) bool {
	whole := step.Handle(table)
	return whole.Sharded() && slices.Equal(step.Handle(indices).Held(), shard.Rows(whole.Type().Shape(), whole.Replicas()))
}
