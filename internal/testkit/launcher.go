package testkit

import (
	"os"
	"regexp"
	"strings"
	"testing"
)

// SetLauncher leaves only the given settings of any launcher, since the tests may run under one. A later one outranks an earlier.
func SetLauncher(t *testing.T, settings string) {
	ofLaunchers := regexp.MustCompile(`^(LOCKSTEP|TORCHELASTIC|PET|SLURM|MASTER|OMPI|MV2|PMI|MPI|PALS|JSM|LOCAL|WORLD|JOB)_\w+|^RANK\b`)
	for _, setting := range os.Environ() {
		if name := ofLaunchers.FindString(setting); name != "" {
			t.Setenv(name, "")
		}
	}
	for setting := range strings.FieldsSeq(settings) {
		name, value, _ := strings.Cut(setting, "=")
		t.Setenv(name, value)
	}
}
