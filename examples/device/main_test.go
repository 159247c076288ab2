package main

import (
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/testutil"
)

func Example() {
	main()
	// Output:
	// 20
	// {Decomposed:map[MulAdd:1] OnHost:map[AllReduce:1 Sum:1]}
}

func TestTheToyIsASoundDevice(t *testing.T) {
	if err := testutil.TestDevice(t.Context(), func() (customdevice.Device, error) { return newToy(0), nil }); err != nil {
		t.Fatal(err)
	}
}
