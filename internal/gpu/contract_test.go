package gpu_test

import (
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/testutil"
)

func TestTheDeviceKeepsTheContract(t *testing.T) {
	kit.SkipIfShort(t)
	device(t)
	kit.OK(t, testutil.TestDevice(t.Context(), openDevice))
}
