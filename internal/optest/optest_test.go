package optest

import (
	"testing"

	"github.com/lockstep/lockstep/customdevice"
)

func TestEveryOpHasAWholeEntry(t *testing.T) {
	for _, def := range customdevice.Ops() {
		op, err := Lookup(def.Name)
		switch {
		case err != nil:
			t.Error(err)
		case op.forwards:
		case op.reference == nil || len(op.Cases(2)) == 0:
			t.Errorf("the entry of %s needs a reference and cases", op.Name)
		case op.readsNoFloats == (len(op.Extremes(37)) > 0):
			t.Errorf("the entry of %s needs either extremes or readsNoFloats", op.Name)
		}
	}
}

func TestEveryEntryIsTheOnlyOneOfAnOp(t *testing.T) {
	seen := map[string]bool{}
	for _, op := range All() {
		if _, err := customdevice.LookupOp(op.Name); err != nil {
			t.Error(err)
		}
		if seen[op.Name] {
			t.Errorf("%s has two entries", op.Name)
		}
		seen[op.Name] = true
	}
}
