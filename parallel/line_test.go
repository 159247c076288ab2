package parallel_test

import (
	"strings"
	"testing"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

func TestAMismatchNamesNoLineButTheUsers(t *testing.T) {
	inProcesses(t, []int{1, 1}, func(process int, d customdevice.Device) {
		err := try(d, func(s *ops.Scope) {
			parallel.AllReduce(s, parallel.DeviceIndex(s), []collective.Reduction{collective.Sum, collective.Max}[process])
		})
		kit.Error(t, err, tensor.InvalidArgument, "parallel/line_test.go:18")
		if text := err.Error(); strings.Count(text, ".go:") != strings.Count(text, "_test.go:") {
			t.Error(text)
		}
	})
}
