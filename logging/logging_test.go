package logging_test

import (
	"errors"
	"strings"
	"sync"
	"testing"

	"github.com/lockstep/lockstep/autodiff"
	"github.com/lockstep/lockstep/customdevice"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
)

// drain returns the record as text, and empties it.
func drain(d *logging.Device) (lines []string) {
	for _, e := range d.Record() {
		lines = append(lines, string(e.Kind)+": "+e.String())
	}
	d.Reset()
	return lines
}

func count(d *logging.Device, name string) (n int) {
	for _, e := range d.Record() {
		if e.Name == name {
			n++
		}
	}
	return n
}

func TestTheRecordHoldsCopiesAndOpsInOrder(t *testing.T) {
	inner, other := kit.CPU(t, 0), kit.CPU(t, 1)
	log := logging.New(inner, logging.WithName(customdevice.LocalName("CUSTOM", 0)))
	kit.Run(t, log, func(s *ops.Scope) {
		m := ops.Copy(s, ops.Const(s.On(other), kit.M))
		kit.Equal(t, drain(log), []string{"copy in: Upload(float32[2,2])"})
		ops.Copy(s, ops.Const(s.On(inner), kit.M))
		kit.Equal(t, drain(log), []string{"copy in: Transfer{mirror=true}(float32[2,2]) -> float32[2,2]"})

		product := ops.MatMul(s, m, m)
		if e := log.Record()[0]; e.Bytes != 16 || e.Start.IsZero() || e.Queued || !strings.Contains(e.Line, "logging_test.go") {
			t.Errorf("the entry is %#v", e)
		}
		kit.Equal(t, drain(log), []string{"op: MatMul{transpose_a=false transpose_b=false}(float32[2,2], float32[2,2]) -> float32[2,2]"})
		kit.Equal(t, product.Device().Name().Short(), "CUSTOM:0")
		kit.Is(t, product, kit.MM)
		kit.Equal(t, drain(log), []string{"copy out: Download(float32[2,2])"})

		before := inner.Memory().InUse
		unwrapped := ops.Copy(s.On(inner), product)
		kit.Is(t, unwrapped, kit.MM)
		kit.Equal(t, []any{unwrapped.Device() == inner, inner.Memory().InUse}, []any{true, before})
	})
}

func TestAroundAQueueTheErrorShowsOnTheWait(t *testing.T) {
	cause := errors.New("broken")
	log := logging.New(kit.Async(t, kit.Failing(kit.CPU(t, 0), "Neg", cause)))
	kit.Error(t, kit.Try(t, log, func(s *ops.Scope) { ops.Neg(s, ops.Const(s, 1)) }), cause)
	record := log.Record()
	kit.Equal(t, []any{len(record), record[1].Name, record[1].Queued, record[1].Err, record[2].Kind}, []any{3, "Neg", true, nil, logging.Wait})
	kit.Error(t, record[2].Err, cause)
}

func TestVariablesShowInTheRecord(t *testing.T) {
	log := logging.New(kit.CPU(t, 0))
	v := kit.Variable(t, log, "v", float32(0))
	kit.Run(t, log, func(s *ops.Scope) { v.Assign(s, kit.Scalar(s, 111)) })
	kit.Run(t, log, func(s *ops.Scope) { kit.Is(t, v.Read(s), float32(111)) })
	v.Destroy(t.Context())
	kit.Equal(t, drain(log), []string{
		"copy in: Upload(float32[])", `op: CreateVariable{name="v"}(float32[]) -> float32[]`,
		"copy in: Upload(float32[])", `op: AssignVariable{name="v"}(float32[]) -> float32[]`,
		`op: ReadVariable{name="v"}(float32[]) -> float32[]`, "copy out: Download(float32[])",
		`op: DestroyVariable{name="v"}(float32[])`,
	})
}

func TestEverythingWorksThroughWrappersInsideAndOutsideAParallelDevice(t *testing.T) {
	inner := logging.New(kit.CPU(t, 0))
	pd := kit.Over(t, inner, kit.CPU(t, 1))
	outer := logging.New(pd)
	kit.Run(t, outer, func(s *ops.Scope) {
		tape, ten := autodiff.Record(s), kit.Scalar(s, 10)
		x := ops.Add(s, parallel.Pack[float32](s, 1, 2), ten)
		kit.Parts[float32](t, s, x, 11, 12)
		kit.Equal(t, []int{count(outer, "Add"), count(inner, "Add")}, []int{1, 1})
		total := parallel.Sum(s, ops.Copy(s, ops.Copy(s.On(pd), x)))
		kit.Is(t, total, float32(23))
		kit.Equal(t, count(inner, "AllReduce"), 1)
		kit.Is(t, tape.Gradient(total, ten), float32(2))
	})
}

func TestAFullRecordKeepsTheNewestAndCountsTheRest(t *testing.T) {
	log := logging.New(kit.CPU(t, 0), logging.WithCapacity(2))
	var users sync.WaitGroup
	for range 10 {
		users.Go(func() { kit.Run(t, log, func(s *ops.Scope) { ops.Iota(s, 0); log.Record() }) })
	}
	users.Wait()
	kit.Run(t, log, func(s *ops.Scope) { ops.Iota(s, 1); ops.Iota(s, 2); ops.Iota(s, 3) })
	kit.Equal(t, log.Dropped(), 11)
	kit.Equal(t, drain(log), []string{"op: Iota{length=2}() -> int64[2]", "op: Iota{length=3}() -> int64[3]"})
}
