package testutil

import (
	"context"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/digest"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/statesum"
	"github.com/lockstep/lockstep/internal/txn"
	"github.com/lockstep/lockstep/variable"
)

// A stepRecord is what one rank held after a step.
type stepRecord struct {
	step  int
	names []string
	sums  []digest.Digest
}

// Record notes that the rank has finished a step, and stores a hash of the rank's part of the variables.
// [CheckRecovery] compares that hash with the one of the undisturbed run. Call it at the start of a job's AfterStep. It
// takes no simulated time, and sends nothing.
func (r *Rank) Record(step int, variables []*variable.Variable) error {
	record := stepRecord{step: step}
	var cells []*txn.Cell
	for _, v := range variables {
		if v == nil || v.Device() == nil {
			return invalid.Argument("a variable to record is nil or zero; make one with variable.New")
		}
		cells, record.names = append(cells, txn.CellOf(v)), append(record.names, v.Name())
	}
	r.recording.Store(true)
	defer r.recording.Store(false)
	all, err := statesum.Of(context.Background(), cells)
	if err != nil || r.isKilled() {
		return err
	}
	for _, pieces := range all {
		record.sums = append(record.sums, statesum.Sum(pieces))
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.records = append(r.records, record)
	return nil
}

// lastStep returns the last that the rank has recorded, or -1.
func (r *Rank) lastStep() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.records) == 0 {
		return -1
	}
	return r.records[len(r.records)-1].step
}

// firstDeparture names the earliest step, and then the first variable, at which some rank's records differ from the same rank's
// in another run.
func firstDeparture(got, want []*Rank) (err error) {
	var earliest int
	for i, r := range got {
		wanted := map[int][]stepRecord{}
		for _, record := range want[i].records {
			wanted[record.step] = append(wanted[record.step], record)
		}
		last := want[i].lastStep()
		for _, record := range r.records {
			switch candidates := wanted[record.step]; {
			case err != nil && record.step >= earliest:
				continue
			case len(candidates) == 0 && last >= 0 && record.step > last:
				err = fmt.Errorf("rank %d goes on to step %d, and in the undisturbed run it ends after step %d; a job that stops early must remember that when it resumes", i, record.step, last)
			case len(candidates) > 0 && !slices.ContainsFunc(candidates, record.equals):
				err = fmt.Errorf("after step %d, rank %d has other bits than in the undisturbed run, first in %s", record.step, i, record.difference(candidates[0]))
			default:
				continue
			}
			earliest = record.step
		}
	}
	return err
}

func (s stepRecord) equals(other stepRecord) bool {
	return slices.Equal(s.names, other.names) && slices.Equal(s.sums, other.sums)
}

func (s stepRecord) difference(other stepRecord) string {
	if !slices.Equal(s.names, other.names) {
		return "which variables it records"
	}
	i := 0
	for s.sums[i] == other.sums[i] {
		i++
	}
	return fmt.Sprintf("variable %q", s.names[i])
}
