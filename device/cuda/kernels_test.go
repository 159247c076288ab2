package cuda

import (
	"errors"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/gpu"
	"github.com/lockstep/lockstep/internal/gpu/backend"
	"github.com/lockstep/lockstep/internal/gpu/gputest"
	"github.com/lockstep/lockstep/internal/gpu/kernels"
	"github.com/lockstep/lockstep/internal/optest"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

// An inspector is a driver that looks at the PTX which it compiles.
type inspector struct {
	backend.Driver
	t        *testing.T
	compiled *sync.Map // by the name of the kernel
}

var (
	// Without a rounding mode, the driver could fuse a product with a sum.
	inexact     = regexp.MustCompile(`\b\w+(\.\w+)*\.(approx|ftz|full)\b[\w.]*|\b(add|sub|mul|mad)\.f(32|64)\b`)
	sharedArray = regexp.MustCompile(`\.shared .*\.b8 \w+\[(\d+)\]`)
)

func (d inspector) Compile(source string) ([]byte, error) {
	name := strings.Fields(source)[1]
	d.compiled.Store(name, true)
	ptx, err := d.Driver.Compile(source)
	if inexact.Match(ptx) { // CUDA's fmod is exact, but starts from an estimate
		withoutFmod := kit.Must(d.Driver.Compile("#define fmod(a, b) (a)\n" + source))
		if instruction := inexact.Find(withoutFmod); instruction != nil {
			d.t.Errorf("the kernel %s has %s", name, instruction)
		}
	}
	shared := 0
	for _, array := range sharedArray.FindAllSubmatch(ptx, -1) {
		shared += kit.Must(strconv.Atoi(string(array[1])))
	}
	if shared > backend.LocalMemory {
		d.t.Errorf("the kernel %s shares %d bytes", name, shared)
	}
	return ptx, err
}

// launchAll has the stand-in check each launch against the kernel's parameters. Large cases are traced, for their chains.
func launchAll(t *testing.T, driver backend.Driver, wide bool, dtypes ...tensor.DType) {
	d := kit.Must(gpu.New(driver, gpu.Settings{Name: nameOf(0), Wide: wide}))
	strict := kit.Must(customdevice.NewFallback(d, customdevice.WithoutHost()))
	var all errgroup.Group
	all.SetLimit(runtime.GOMAXPROCS(0))
	launch := func(cases []gputest.Case, traced bool) {
		for _, c := range cases {
			all.Go(func() error {
				_, err := c.Run(t.Context(), strict, traced)
				return err
			})
		}
	}
	launch(gputest.Cases(), true)
	for _, op := range optest.All() {
		if !catalog.Of(op.Name).Routes { // the host would take indices from kernels that have not run
			launch(gputest.OpCases(op, dtypes...), false)
		}
	}
	kit.OK(t, errors.Join(all.Wait(), d.Close()))
}

func TestNVRTCCompilesEveryKernelWithExactArithmetic(t *testing.T) {
	kit.SkipIfShort(t)
	UseStandIn(t).Set("architecture", futureGPU)
	var compiled sync.Map
	driver := inspector{kit.Must(openDriver(0, ownProducts)), t, &compiled}
	launchAll(t, driver, false, tensor.Float32, tensor.Float64, tensor.BFloat16, tensor.Int8, tensor.Uint64, tensor.Bool)
	for _, name := range kernels.Names() {
		if _, ok := compiled.Load(name); !ok {
			t.Errorf("no case has the kernel %s", name)
		}
	}
}

func TestKernelsWithWideIndicesCompileToMachineCode(t *testing.T) {
	kit.SkipIfShort(t)
	UseStandIn(t)
	launchAll(t, kit.Must(openDriver(0, ownProducts)), true, tensor.Float32)
}
