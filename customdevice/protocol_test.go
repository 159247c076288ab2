package customdevice_test

//go:generate go test -run ^TestNoOpDefinitionHasChanged$ -record-new-ops

import (
	"encoding/json"
	"flag"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	kit "github.com/lockstep/lockstep/internal/testkit"
)

var builtInOps = customdevice.Ops() // before any test registers its own

var recordNewOps = flag.Bool("record-new-ops", false, "add the ops that "+opRecords+" lacks to it")

const opRecords = "testdata/ops.jsonl"

// The file only grows: programs and devices rely on what each op takes and how it is marked. So recording adds
// lines for new names, and never changes or drops one.
func TestNoOpDefinitionHasChanged(t *testing.T) {
	current := map[string]string{}
	for _, def := range builtInOps {
		bare := *def
		bare.Doc = ""
		current[def.Name] = string(kit.Must(json.Marshal(bare))) + "\n"
	}
	lines := slices.Collect(strings.Lines(string(kit.Must(os.ReadFile(opRecords)))))
	for _, line := range lines {
		var recorded struct{ Name string }
		kit.OK(t, json.Unmarshal([]byte(line), &recorded))
		if current[recorded.Name] != line {
			t.Errorf("this op has changed or gone; keep it, and give the new meaning a new name, or delete its line if it was never released:\nwas %snow %s", line, current[recorded.Name])
		}
		delete(current, recorded.Name)
	}
	if t.Failed() || len(current) == 0 {
		return
	}
	for name, line := range current {
		if !*recordNewOps {
			t.Errorf("%s is not in %s; run go generate ./... and commit the result", name, opRecords)
		}
		lines = append(lines, line)
	}
	if *recordNewOps {
		slices.Sort(lines)
		kit.OK(t, os.WriteFile(opRecords, []byte(strings.Join(lines, "")), 0o644))
	}
}
