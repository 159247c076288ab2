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

type named struct {
	customdevice.Device
	name customdevice.Name
}

func (n *named) Name() customdevice.Name { return n.name }

func TestARegistryFindsWhateverItTakes(t *testing.T) {
	for short, name := range map[string]customdevice.Name{
		"NPU:1":         {Type: "NPU", Index: 1},
		"npu:0":         {Job: "localhost", Type: "npu"},
		"/task:2/NPU:0": {Task: 2, Type: "Npu"},
	} {
		var registry customdevice.Registry
		d := &named{name: name}
		kit.OK(t, registry.Add(d))
		for _, text := range []string{short, name.String()} {
			found, err := registry.Lookup(text)
			kit.OK(t, err)
			kit.Equal(t, found == d, true)
		}
		kit.Error(t, registry.Add(&named{name: kit.Must(customdevice.ParseName(short))}), tensor.AlreadyExists, "NPU")
	}
}

func TestARegistryRefusesANameThatCannotBeLookedUp(t *testing.T) {
	for _, name := range []customdevice.Name{
		{}, {Type: "MY NPU"}, {Type: "3D"}, {Type: "NPU", Index: -1}, {Type: "NPU", Task: -1}, {Type: "NPU", Replica: 1e9}, {Job: "a/b", Type: "NPU"},
	} {
		var registry customdevice.Registry
		kit.Error(t, registry.Add(cpu.New(0), &named{name: name}), tensor.InvalidArgument, "never be found", name.String())
		kit.Equal(t, len(registry.Devices()), 0)
	}
}
