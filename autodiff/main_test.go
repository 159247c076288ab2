package autodiff_test

import (
	"testing"

	"go.uber.org/goleak"

	"github.com/lockstep/lockstep/ops"
)

type (
	scope  = *ops.Scope
	handle = ops.Handle
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }
