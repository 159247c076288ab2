package plugin_test

import (
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"

	"go.uber.org/goleak"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/plugin"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

func TestMain(m *testing.M) {
	kit.Must(0, customdevice.Register(customdevice.OpDef{
		Name: "Probe",
		Attrs: map[string]customdevice.AttrKind{
			"a": customdevice.AttrBool, "b": customdevice.AttrInt, "c": customdevice.AttrFloat, "d": customdevice.AttrString,
			"e": customdevice.AttrInts, "f": customdevice.AttrDType,
		},
		Shape: func(customdevice.Attrs, []customdevice.Type) ([]customdevice.Type, error) {
			return []customdevice.Type{customdevice.NewType(tensor.Int32, nil)}, nil
		},
	}))
	registerGauge()
	goleak.VerifyTestMain(m)
}

func probe(t *testing.T, change string) string {
	return kit.SharedLibrary(t, "testdata/probe.c", "-I.", "-pthread", "-DCHANGE="+change)
}

func open(t *testing.T, path string) []customdevice.Device {
	devices, err := plugin.Open(path)
	kit.OK(t, err)
	t.Cleanup(func() {
		for _, d := range devices {
			kit.OK(t, d.Close())
		}
	})
	return devices
}

func ask(t *testing.T, d customdevice.Device) error {
	return kit.Try(t, d, func(s *ops.Scope) {
		ops.Apply(s, "Probe", customdevice.Attrs{"a": true, "b": -7, "c": 0.5, "d": "text", "e": []int{3, 4}, "f": tensor.BFloat16})
	})
}

func TestPlugInsPassTheSuite(t *testing.T) {
	for name, path := range map[string]string{
		"the sample": kit.SharedLibrary(t, "sample/sample.c", "-I."), "on one thread": probe(t, "probe.flags = LOCKSTEP_ONE_THREAD"),
		"the sample as released": kit.SharedLibrary(t, "sample/sample.c", "-Itestdata/released"),
		"with queues":            kit.SharedLibrary(t, "sample/queued.c", "-I.", "-pthread"), "with queues on one thread": gauged(t, onOneThread),
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { // so that only a hang, and no busy machine, tries the suite's patience
				kit.OK(t, testutil.TestDevice(t.Context(), func() (customdevice.Device, error) {
					devices := open(t, path)
					return kit.Sampled(devices[1]), devices[0].Close()
				}))
			})
		})
	}
}

func TestTheSampleComputesWithoutTheHost(t *testing.T) {
	d := open(t, kit.SharedLibrary(t, "sample/sample.c", "-I."))[1]
	kit.Equal(t, d.Name().Short(), "SAMPLE:1")
	kit.Run(t, kit.Must(customdevice.NewFallback(d, customdevice.WithoutHost())), func(s *ops.Scope) {
		m := ops.Reshape(s, ops.Const(s, []float32{1, 2, 3, 4}), 2, 2)
		kit.Is(t, ops.MatMul(s, m, m), kit.MM)
	})
}

func TestAPlugInIsInitializedOnceAndGetsAllOfAnOp(t *testing.T) {
	path := probe(t, "")
	link := filepath.Join(t.TempDir(), "link.so")
	kit.OK(t, os.Symlink(path, link))
	first, second := open(t, path), open(t, link)
	kit.Run(t, first[0], func(s *ops.Scope) { s.Keep(kit.Scalar(s, 1)) })
	kit.Error(t, ask(t, second[0]), tensor.ResourceExhausted, "Probe on SAMPLE:0", "inits=1 devices=4 buffers=1 sized=1 replica=0/1 a=1,-7,0.5,text,2:4,1")
	kit.OK(t, first[0].Close())
	kit.Error(t, ask(t, second[0]), tensor.ResourceExhausted, "devices=3 buffers=0")
}

func TestAnOlderShorterStructStillLoads(t *testing.T) {
	d := open(t, probe(t, "probe.size = offsetof(lockstep_plugin, execute)"))[0]
	kit.Error(t, ask(t, d), tensor.Unimplemented, "declined")
	kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, ops.Neg(s, kit.Scalar(s, 1)), float32(-1)) })
}

func TestWhatIsNoPlugInIsRefusedAndLeavesNothing(t *testing.T) {
	_, err := plugin.Open("none.so")
	kit.Error(t, err, tensor.NotFound, "none.so")
	for words, path := range map[string]string{
		"cannot be loaded":       "lockstep_plugin.h",
		"has no function":        kit.SharedLibrary(t, "sample/sample.c", "-I.", "-Dlockstep_plugin_init=other"),
		"version 2":              probe(t, "probe.abi_version = 2"),
		"lacks one":              probe(t, "probe.size = 16"),
		`of type "/job:a/b"`:     probe(t, `probe.type = "/job:a/b"`),
		"only some of compile":   gauged(t, "gauge.run = NULL"),
		"only some of open_queu": gauged(t, "gauge.wait = NULL"),
		"NULL, and gave no reas": probe(t, "return NULL"),
	} {
		_, err := plugin.Open(path)
		kit.Error(t, err, tensor.FailedPrecondition, words)
		if words == "version 2" { // the same path must work once it is rebuilt
			kit.OK(t, os.Rename(probe(t, ""), path))
			kit.Error(t, ask(t, open(t, path)[0]), tensor.ResourceExhausted, "inits=1 devices=2")
		}
	}
	_, err = plugin.Open(probe(t, "probe.device_count = 3"))
	kit.Error(t, err, tensor.Unavailable, "SAMPLE:2", "unplugged")
}
