package wire

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

// The file holds what the first release says of its ops when it connects.
func TestReleasedWorkersAgreeOnEveryOp(t *testing.T) {
	hashes := OpHashes()
	for line := range strings.Lines(string(kit.Must(os.ReadFile("testdata/op_hashes.txt")))) {
		name, want, _ := strings.Cut(strings.TrimSpace(line), " ")
		if got := fmt.Sprintf("%016x", hashes[name]); got != want {
			t.Errorf("op %s has hash %s, and a released worker would refuse all but %s", name, got, want)
		}
	}
}

func TestTheTwoSidesMustAgreeOnVersionAndOps(t *testing.T) {
	kit.OK(t, CheckHello(&protocol.Hello{Version: Version, Ops: map[string]uint64{"Add": OpHashes()["Add"], "Newer": 1}}))
	kit.Error(t, CheckHello(&protocol.Hello{Version: Version + 1}), tensor.FailedPrecondition, "versions 1 and 2")
	kit.Error(t, CheckHello(&protocol.Hello{Version: Version, Ops: map[string]uint64{"Add": 1}}), tensor.FailedPrecondition, `"Add"`)
}
