package wire

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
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

func TestANameThatOnlyOneSideHasRegisteredIsNotShared(t *testing.T) {
	t.Parallel()
	kit.Alone(t, func() { // since registrations last
		stock := &protocol.Hello{Version: Version, Ops: OpHashes()}
		other := &protocol.Hello{Version: Version, Ops: map[string]uint64{"Sin": 1, "lockstep.Sin": 2}}
		kit.OK(t, CheckHello(other))
		kit.Equal(t, []bool{Knows(stock, "Sin"), Knows(other, "Sin")}, []bool{true, false})

		same := func(_ customdevice.Attrs, in []customdevice.Type) ([]customdevice.Type, error) { return in, nil }
		kit.OK(t, customdevice.Register(customdevice.OpDef{Name: "Sin", Operands: 1, Pure: true, Shape: same}))
		alike := &protocol.Hello{Version: Version, Ops: OpHashes()}
		kit.OK(t, CheckHello(stock))
		kit.Equal(t, []bool{Knows(stock, "Sin"), Knows(stock, "Cos"), Knows(alike, "Sin")}, []bool{false, true, true})
		alike.Ops["Sin"]++
		kit.Error(t, CheckHello(alike), tensor.FailedPrecondition, `"Sin"`)
	})
}
