package main

import (
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/testutil"
)

func Example() {
	main()
	// Output:
	// two vectors of 100 floats: <nil>
	// two vectors of 200 floats: Neg on CPU:0 at quota/main.go:17: 800 more bytes would pass the quota of 1000
	// two vectors of 100 floats: <nil>
}

func TestTheWrapperIsASoundDevice(t *testing.T) {
	err := testutil.TestDevice(t.Context(), func() (customdevice.Device, error) {
		return withQuota(testutil.TrackBuffers(cpu.New(0)), 1<<20), nil
	})
	if err != nil {
		t.Fatal(err)
	}
}
