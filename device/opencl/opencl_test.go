package opencl_test

import (
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/opencl"
	"github.com/lockstep/lockstep/testutil"
)

func TestTheDeviceKeepsTheContract(t *testing.T) {
	if err := testutil.TestDevice(t.Context(), func() (customdevice.Device, error) { return opencl.New(0) }); err != nil {
		t.Fatal(err)
	}
}
