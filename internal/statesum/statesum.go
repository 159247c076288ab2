// Package statesum hashes what one process holds of some variables, without a word to the other processes.
//
// A hash is a sum over the blocks by which values are sharded. So the hashes of all processes add up to that of the whole
// variable, whether it is sharded or not.
package statesum

import (
	"context"
	"fmt"
	"slices"

	"github.com/cespare/xxhash/v2"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/digest"
	"github.com/lockstep/lockstep/internal/shard"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/internal/txn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
)

// Of returns the hash of each cell's value, all from one snapshot. Of a mirrored one it reads the first replica here.
func Of(ctx context.Context, cells []*txn.Cell) ([]digest.Digest, error) {
	sums := make([]digest.Digest, len(cells))
	err := ops.Run(ctx, nil, func(s *ops.Scope) error {
		for i, cell := range cells {
			var value step.Handle
			err := txn.With((*step.Scope)(s), cell, func(u *txn.Use) { value = u.Current() })
			if err != nil {
				return err
			}
			err = value.Inspect(func(alone *step.Scope, lent step.Handle) (err error) {
				sums[i], err = ofParts(ctx, cell, (*ops.Scope)(alone), ops.Handle(lent))
				return err
			})
			if err != nil {
				return fmt.Errorf("reading variable %q: %w", cell.Name, err)
			}
		}
		return nil
	})
	return sums, err
}

// IsSpread reports whether each process holds another part of the cell's value.
func IsSpread(cell *txn.Cell) bool { return cell.Sharded || cell.Type.Kind == customdevice.PerDevice }

func ofParts(ctx context.Context, cell *txn.Cell, s *ops.Scope, value ops.Handle) (sum digest.Digest, _ error) {
	parts := parallel.UnpackReplicas(s, value)
	if !IsSpread(cell) {
		parts = parts[:min(len(parts), 1)]
	}
	first, _ := customdevice.Span(s.Device())
	for i, part := range parts {
		t, err := part.Read(ctx)
		if err != nil {
			return 0, err
		}
		sum += ofPart(cell, first+i, customdevice.Replicas(s.Device()), t.Bytes())
	}
	return sum, nil
}

func ofPart(cell *txn.Cell, replica, replicas int, data []byte) (sum digest.Digest) {
	seed := digest.Types(cell.Type)
	if cell.Type.Kind == customdevice.PerDevice {
		return seed.Add(digest.Digest(replica)).Add(hash(data))
	}
	shape := cell.Type.Shape()
	if !shard.Divisible(shape) {
		return seed.Add(hash(data))
	}
	row := 0
	if cell.Sharded {
		row = shard.Start(shape, replicas, replica)
	}
	for block := range slices.Chunk(data, shard.BlockLength(shape)*cell.Type.DType.Size()) {
		sum += seed.Add(digest.Digest(row)).Add(hash(block))
		row += shard.BlockRows(shape)
	}
	return sum
}

func hash(data []byte) digest.Digest { return digest.Digest(xxhash.Sum64(data)) }
