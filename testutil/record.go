package testutil

import (
	"slices"

	"github.com/google/go-cmp/cmp"

	"github.com/lockstep/lockstep/logging"
)

// DiffOps compares a logging device's record with the calls that are expected, in order, and returns a diff of the
// two, or "" if they agree. Each call is given by its name, such as "MatMul" or "Upload", or in full as
// [logging.Entry.String] formats it. Waits are left out; a logging filter can leave out more.
func DiffOps(record []logging.Entry, want ...string) string {
	wanted := map[string]bool{}
	for _, call := range want {
		wanted[call] = true
	}
	got := []string{}
	for _, e := range record {
		switch i, full := len(got), e.String(); {
		case e.Kind == logging.Wait:
		case i < len(want) && want[i] == full, !wanted[e.Name], wanted[full] && (i >= len(want) || want[i] != e.Name):
			got = append(got, full)
		default:
			got = append(got, e.Name)
		}
	}
	if slices.Equal(got, want) {
		return ""
	}
	return "the record differs (-want +got):\n" + cmp.Diff(want, got)
}
