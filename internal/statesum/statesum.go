// Package statesum hashes what one process holds of some variables, without a word to the other processes.
//
// A value is hashed in pieces, one for each replica, and its hash is the sum of those that differ. Replicas that agree on a mirrored value
// so count once, and one that has drifted shows. A piece is itself a sum over the blocks by which values are sharded, so sharding changes no hash.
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

// Of returns this process's pieces of each cell's value, all from one snapshot.
func Of(ctx context.Context, cells []*txn.Cell) ([][]digest.Digest, error) {
	pieces := make([][]digest.Digest, len(cells))
	err := ops.Run(ctx, nil, func(s *ops.Scope) error {
		for i, cell := range cells {
			var value step.Handle
			err := txn.With((*step.Scope)(s), cell, func(u *txn.Use) { value = u.Current() })
			if err != nil {
				return err
			}
			err = value.Inspect(func(alone *step.Scope, lent step.Handle) (err error) {
				pieces[i], err = ofParts(ctx, cell, (*ops.Scope)(alone), ops.Handle(lent))
				return err
			})
			if err != nil {
				return fmt.Errorf("reading variable %q: %w", cell.Name, err)
			}
		}
		return nil
	})
	return pieces, err
}

// Sum returns the hash of a value from its pieces, of one process or of all.
func Sum(pieces []digest.Digest) (sum digest.Digest) {
	for _, piece := range slices.Compact(slices.Sorted(slices.Values(pieces))) {
		sum += piece
	}
	return sum
}

func ofParts(ctx context.Context, cell *txn.Cell, s *ops.Scope, value ops.Handle) (pieces []digest.Digest, _ error) {
	first, _ := customdevice.Span(s.Device())
	for i, part := range parallel.UnpackReplicas(s, value) {
		t, err := part.Read(ctx)
		if err != nil {
			return nil, err
		}
		pieces = append(pieces, ofPart(cell, first+i, customdevice.Replicas(s.Device()), t.Bytes()))
	}
	return slices.Compact(pieces), nil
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
