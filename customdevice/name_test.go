package customdevice_test

import (
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

const fullName = "/job:localhost/replica:0/task:0/device:CPU:1"

func TestShortNamesAreCompletedFromTheLocalTask(t *testing.T) {
	for _, text := range []string{fullName, "CPU:1", "cpu:1", "/cpu:1", "/device:CPU:1", "/job:localhost/device:CPU:1"} {
		kit.Equal(t, kit.Must(customdevice.ParseName(text)).String(), fullName)
	}
	kit.Equal(t, kit.Must(customdevice.ParseName("/job:worker/task:3/device:XLA_GPU:2")),
		customdevice.Name{Job: "worker", Task: 3, Type: "XLA_GPU", Index: 2})
	for _, text := range []string{"", "CPU", "CPU:-1", "CPU:1 ", "/job:worker/task:3", "/job:aCPU:0", "CPU:99999999999999999999"} {
		_, err := customdevice.ParseName(text)
		kit.Error(t, err, tensor.InvalidArgument, "CPU:0")
	}
}

func TestARegistryFindsDevicesByEitherForm(t *testing.T) {
	var registry customdevice.Registry
	devices := cpu.Devices(2)
	kit.OK(t, registry.Add(devices...))
	for _, name := range []string{"cpu:1", fullName} {
		kit.Equal(t, kit.Must(registry.Lookup(name)) == devices[1], true)
	}
	kit.Error(t, registry.Add(cpu.New(2), cpu.New(1)), tensor.AlreadyExists, fullName)
	_, err := registry.Lookup("CPU:2")
	kit.Error(t, err, tensor.NotFound, "[CPU:0, CPU:1]")
}
