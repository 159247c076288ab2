package customdevice_test

import (
	"cmp"
	"regexp"
	"slices"
	"strconv"
	"strings"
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

func TestNamesFollowTheirGrammar(t *testing.T) {
	grammar := regexp.MustCompile(`^(?:/job:([\w.-]+))?(?:/replica:(\d{1,9}))?(?:/task:(\d{1,9}))?(?:^|/|/device:)([A-Za-z]\w*):(\d{1,9})$`)
	choices := [][]string{
		{"", "/job:a.b-c_1", "/job:", "/job:a b", "/job:7", "job:a", "/task:1"},
		{"", "/replica:007", "/replica:", "/replica:+1", "/replica:1234567890", "/job:a"},
		{"", "/task:999999999", "/task:x", "/task:-1", "/replica:2"},
		{"", "/", "/device:", "device:", "//", "/device:/"},
		{"", "cpu", "XLA_2", "2D", "_A", "é", "device", "task", "job", "replica"},
		{"", ":", ":0", ":12", ":1:2", ":1/", ":1\n"},
	}
	texts := []string{""}
	for _, parts := range choices {
		var longer []string
		for _, text := range texts {
			for _, part := range parts {
				longer = append(longer, text+part)
			}
		}
		texts = longer
	}
	number := func(digits string) int { return kit.Must(strconv.Atoi("0" + digits)) }
	for _, text := range texts {
		var want customdevice.Name
		if p := grammar.FindStringSubmatch(text); p != nil && !slices.Contains([]string{"job", "replica", "task"}, p[4]) {
			want = customdevice.Name{
				Job: cmp.Or(p[1], "localhost"), Replica: number(p[2]), Task: number(p[3]), Type: strings.ToUpper(p[4]), Index: number(p[5]),
			}
		}
		if got, err := customdevice.ParseName(text); got != want || (err == nil) != (want.Type != "") {
			t.Fatalf("ParseName(%q) = %#v, %v; want %#v", text, got, err, want)
		}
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
