package remote

import (
	"fmt"
	"os"
	"strings"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
)

// The file holds what the first release says of its ops when it connects.
func TestReleasedWorkersAgreeOnEveryOp(t *testing.T) {
	hashes := opHashes()
	for line := range strings.Lines(string(kit.Must(os.ReadFile("testdata/op_hashes.txt")))) {
		name, want, _ := strings.Cut(strings.TrimSpace(line), " ")
		if got := fmt.Sprintf("%016x", hashes[name]); got != want {
			t.Errorf("op %s has hash %s, and a released worker would refuse all but %s", name, got, want)
		}
	}
}
