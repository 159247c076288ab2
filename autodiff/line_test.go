package autodiff_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func TestAFailureInTheBackwardPassNamesTheUsersLine(t *testing.T) {
	d := kit.Failing(kit.CPU(t, 0), "BroadcastLike", tensor.Internal)
	err := kit.Try(t, d, func(s *ops.Scope) {
		tape, x := autodiff.Record(s), ops.Const(s, kit.M)
		tape.Gradient(ops.Sum(s, x), x)
	})
	if call, ok := errors.AsType[*customdevice.CallError](err); !ok || !strings.HasPrefix(call.Line, "autodiff/line_test.go:") {
		t.Errorf("got %v", err)
	}
}
