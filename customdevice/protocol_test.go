package customdevice_test

import (
	"encoding/json"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	kit "github.com/lockstep/lockstep/internal/testkit"
)

// The file only grows: programs and devices rely on what each op takes and how it is marked.
func TestNoOpDefinitionHasChanged(t *testing.T) {
	recorded := strings.Split(string(kit.Must(os.ReadFile("testdata/ops.jsonl"))), "\n")
	lines := []string{""}
	for _, def := range builtInOps {
		bare := *def
		bare.Doc = ""
		if lines = append(lines, string(kit.Must(json.Marshal(bare)))); !slices.Contains(recorded, lines[len(lines)-1]) {
			t.Errorf("if this op is new, add it to testdata/ops.jsonl:\n%s", lines[len(lines)-1])
		}
	}
	for _, line := range recorded {
		if !slices.Contains(lines, line) {
			t.Errorf("this op has changed or gone; keep it, and give the new meaning a new name:\n%s", line)
		}
	}
}

var builtInOps = customdevice.Ops() // before any test registers its own
