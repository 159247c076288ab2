package variable

import (
	"context"
	"encoding/json"
	"fmt"
	"io"

	"github.com/lockstep/lockstep/internal/digest"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/internal/statesum"
	"github.com/lockstep/lockstep/internal/txn"
)

// A digestLine is the state after one step. Its JSON is a file format.
type digestLine struct {
	Step      int           `json:"step"`
	Variables []namedDigest `json:"variables"`
}

type namedDigest struct {
	Name   string `json:"name"`
	Digest string `json:"digest"`
}

// WriteDigests writes one line of JSON with the number of a step and a 64-bit hash of each variable, for [CompareDigests].
// A hash does not depend on where the replicas are, or on sharding, and changes if any one of them holds other bits.
// train.Fit does this after each step for a job with Digests.
//
// On a device that spans processes, all call it between the same two steps, and only the first writes. The others' w may be nil.
func WriteDigests(ctx context.Context, w io.Writer, step int, variables []*Variable) error {
	variables, err := distinct(variables)
	if err != nil {
		return err
	}
	if ctx == nil || len(variables) == 0 || step < 0 {
		return invalid.Argument("WriteDigests needs a context, a step from 0 on, and some variables")
	}
	cells := make([]*txn.Cell, len(variables))
	for i, v := range variables {
		cells[i] = txn.CellOf(v)
	}
	processes := processesOf(variables)
	own, err := statesum.Of(ctx, cells)
	all, err := job.Gather(ctx, processes, job.Digests, own, err)
	if err != nil {
		return err
	}
	return inFirst(ctx, processes, func() error {
		if w == nil {
			return invalid.Argument("WriteDigests needs a writer that is not nil")
		}
		line, err := lineOf(step, cells, all)
		if err != nil {
			return err
		}
		if err := json.NewEncoder(w).Encode(line); err != nil { // in one Write, so that a job that is killed leaves whole lines
			return fmt.Errorf("writing the digests of step %d: %w", step, err)
		}
		return nil
	})
}

// lineOf takes each process's pieces of the cells.
func lineOf(step int, cells []*txn.Cell, all [][][]digest.Digest) (digestLine, error) {
	for process, own := range all {
		if len(own) != len(cells) {
			return digestLine{}, invalid.Argument("process 0 has %d variables and process %d has %d; give all the same", len(cells), process, len(own))
		}
	}
	line := digestLine{Step: step}
	for i, cell := range cells {
		var pieces []digest.Digest
		for _, own := range all {
			pieces = append(pieces, own[i]...)
		}
		line.Variables = append(line.Variables, namedDigest{cell.Name, fmt.Sprintf("%016x", uint64(statesum.Sum(pieces)))})
	}
	return line, nil
}
