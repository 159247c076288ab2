package tensorflow_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/tensorflow"
	"github.com/lockstep/lockstep/internal/dynlib"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/testutil"
)

// inOwnProcess runs the test again in a process with more variables, and reports whether this is that process.
// TensorFlow keeps its pluggable devices and its settings for good.
func inOwnProcess(t *testing.T, environment ...string) bool {
	const marker = "LOCKSTEP_TEST_OWN_PROCESS"
	if os.Getenv(marker) != "" {
		return true
	}
	own := slices.Clone(startingEnvironment)
	open(t, 1) // which may skip
	kit.Program(t, "cc")
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	cmd.Env = slices.Concat(own, environment, []string{marker + "=1"})
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Errorf("%v:\n%s", err, out)
	}
	return false
}

var startingEnvironment = os.Environ()

func pluggable(t *testing.T) string { return kit.SharedLibrary(t, "testdata/pluggable.c", "-std=c2x") }

// openGPU returns the second GPU of a pluggable device.
func openGPU(t *testing.T, options ...tensorflow.Option) customdevice.Device {
	devices, err := tensorflow.Open(options...)
	kit.OK(t, err)
	var names []string
	for _, d := range devices {
		names = append(names, d.Name().Short())
		t.Cleanup(func() { kit.OK(t, d.Close()) })
	}
	kit.Equal(t, names, []string{"TF_CPU:0", "TF_GPU:0", "TF_GPU:1"})
	return devices[2]
}

func TestAnOpWithNoKernelForAGPUFallsBack(t *testing.T) {
	if !inOwnProcess(t) {
		return
	}
	d := kit.Must(customdevice.NewFallback(openGPU(t, tensorflow.WithPluggableDevices(pluggable(t)))))
	kit.Run(t, d, func(s *ops.Scope) {
		m := ops.Neg(s, ops.Const(s, kit.M))
		kit.Is(t, ops.MatMul(s, m, m), kit.MM)
	})
	kit.Equal(t, d.Counts().OnHost, map[string]int{"MatMul": 1})
	kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, ops.Neg(s, ops.Const(s, 2.0)), -2.0) }) // a kernel, but for another type
	kit.Equal(t, d.Counts().OnHost, map[string]int{"MatMul": 1, "Neg": 1})
	kit.Equal(t, tensorflow.LiveHandles(), 0)
}

func TestAPluggableGPUPassesTheSuite(t *testing.T) {
	kit.SkipIfShort(t) // our side is the same as with TensorFlow's CPUs
	if !inOwnProcess(t) {
		return
	}
	option := tensorflow.WithPluggableDevices(pluggable(t))
	synctest.Test(t, func(t *testing.T) {
		kit.OK(t, testutil.TestDevice(t.Context(), func() (customdevice.Device, error) { return openGPU(t, option), nil }))
	})
}

func TestAPluggableDeviceIsLoadedOnceByAnyName(t *testing.T) {
	if !inOwnProcess(t) {
		return
	}
	open(t, 1) // it may come after a context
	path, link, duplicate := pluggable(t), filepath.Join(t.TempDir(), "link.so"), filepath.Join(t.TempDir(), "copy.so")
	kit.OK(t, os.Symlink(path, link))
	kit.OK(t, os.WriteFile(duplicate, kit.Must(os.ReadFile(path)), 0o600))
	for _, name := range []string{path, path, link, duplicate} {
		d := openGPU(t, tensorflow.WithPluggableDevices(name), tensorflow.WithPluggableDevices(path))
		kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, ops.Neg(s, kit.Scalar(s, 1)), float32(-1)) })
	}
}

// settings asks TensorFlow whether it would use TF32, and whether it demands deterministic kernels.
func settings(t *testing.T) (answers []bool) {
	open(t, 1)
	so := kit.Must(dynlib.Open(true, os.Getenv("LOCKSTEP_TENSORFLOW"), "libtensorflow.so.2"))
	for _, function := range []string{"_ZN3tsl33tensor_float_32_execution_enabledEv", "_ZN3tsl21OpDeterminismRequiredEv"} {
		address := so.Address(function)
		kit.OK(t, so.Err())
		answers = append(answers, uint8(dynlib.Call(address)) != 0)
	}
	return answers
}

func TestGPUsGetFullPrecisionAndDeterministicKernels(t *testing.T) {
	kit.Equal(t, settings(t), []bool{false, true})
}

func TestTheUserMayAskForTF32AndForAnyKernels(t *testing.T) {
	if inOwnProcess(t, "NVIDIA_TF32_OVERRIDE=1", "TF_DETERMINISTIC_OPS=0") {
		kit.Equal(t, settings(t), []bool{true, false})
	}
}
