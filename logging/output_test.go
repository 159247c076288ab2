package logging_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"log/slog"
	"runtime"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/lockstep/lockstep/customdevice"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

func TestOptionsRefuseCopiesOutAndInferredPlacement(t *testing.T) {
	inner := kit.CPU(t, 0)
	sealed := logging.New(inner, logging.WithoutCopiesOut())
	kit.Run(t, sealed, func(s *ops.Scope) { ops.Neg(s, ops.Const(s, 1)) })
	for _, leave := range []func(*ops.Scope, ops.Handle){
		func(s *ops.Scope, x ops.Handle) { _, _ = x.Read(s.Context()) },
		func(s *ops.Scope, x ops.Handle) { ops.Neg(s.On(inner), x) },
		func(s *ops.Scope, x ops.Handle) { ops.Neg(s.On(kit.CPU(t, 1)), x) },
	} {
		err := kit.Try(t, sealed, func(s *ops.Scope) {
			leave(s, ops.Const(s, 1))
			if record := sealed.Record(); record[len(record)-1].Err != nil {
				s.Fail("Read", record[len(record)-1].Err)
			}
		})
		kit.Error(t, err, tensor.PermissionDenied, "WithoutCopiesOut")
	}
	onHost := logging.New(&kit.CopyOnly{}, logging.WithoutCopiesOut())
	kit.Error(t, kit.Try(t, onHost, func(s *ops.Scope) { ops.Neg(s, ops.Const(s, 1)) }), tensor.PermissionDenied)
	whole := logging.New(kit.Parallel(t, 2), logging.WithoutCopiesOut())
	kit.Error(t, kit.Try(t, whole, func(s *ops.Scope) { parallel.Unpack(s, ops.Const(s, 1)) }), tensor.PermissionDenied)

	explicit := logging.New(inner, logging.WithoutInferredPlacement())
	for _, d := range []customdevice.Device{explicit, kit.Over(t, explicit)} {
		kit.Run(t, nil, func(s *ops.Scope) { kit.Is(t, ops.Neg(s.On(d), ops.Const(s.On(d), 1)), -1) })
		kit.Error(t, kit.Try(t, nil, func(s *ops.Scope) { ops.Neg(s, ops.Const(s.On(d), 1)) }), tensor.PermissionDenied, "Neg", "Scope.On")
	}
}

func TestEntriesGoToTheLoggerIfTheyPassTheFilters(t *testing.T) {
	var out bytes.Buffer
	log := logging.New(kit.Failing(kit.CPU(t, 0), "Exp", errors.New("broken")), logging.WithLogger(slog.New(slog.NewJSONHandler(&out, nil))),
		logging.WithOnly("Sum", "Exp"), logging.WithFilter(func(e logging.Entry) bool { return e.Operands[0].DType == tensor.Float64 }))
	_ = kit.Try(t, log, func(s *ops.Scope) {
		ops.Sum(s, ops.Const(s, 1))
		ops.Exp(s, ops.Sum(s, ops.Const(s, []float64{1, 2}), 0))
	})
	var lines []map[string]any
	for line := range strings.Lines(out.String()) {
		var fields map[string]any
		kit.OK(t, json.Unmarshal([]byte(line), &fields))
		for _, varies := range []string{"time", "duration", "step", "line"} {
			if fields[varies] == nil {
				t.Errorf("%s has no %s", line, varies)
			}
			delete(fields, varies)
		}
		lines = append(lines, fields)
	}
	kit.Equal(t, lines, []map[string]any{
		{"level": "INFO", "msg": "op", "device": "CPU:0", "name": "Sum", "replica": 0.0, "bytes": 8.0, "attrs": "axes=[0]", "operands": "float64[2]", "results": "float64[]"},
		{"level": "ERROR", "msg": "op", "device": "CPU:0", "name": "Exp", "replica": 0.0, "bytes": 8.0, "error": "broken", "operands": "float64[]", "results": "float64[]"},
	})
	kit.Equal(t, testutil.DiffOps(log.Record(), "Sum", "Exp"), "")
}

func TestPanicsAreRecordedAndLeakNothing(t *testing.T) {
	log := logging.New(testutil.Inject(kit.CPU(t, 0), testutil.AtEvery("Iota"), testutil.Panic(nil)))
	kit.Error(t, kit.Try(t, log, func(s *ops.Scope) { ops.Iota(s, 1) }), tensor.Internal)
	kit.Error(t, log.Record()[0].Err, testutil.ErrInjected)
	log = logging.New(kit.CPU(t, 1), logging.WithFilter(func(logging.Entry) bool { panic("in the filter") }))
	kit.Error(t, kit.Try(t, log, func(s *ops.Scope) { ops.Iota(s, 1) }), tensor.Internal, "in the filter")
}

func slow(d customdevice.Device, op string, delay time.Duration) customdevice.Device {
	return testutil.Inject(d, testutil.AtEvery(op), testutil.Delay(delay))
}

func TestTheSummaryCountsWhatTheRecordHasDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		first := logging.New(slow(kit.CPU(t, 0), "Neg", time.Millisecond), logging.WithCapacity(1))
		second := logging.New(&kit.CopyOnly{}, logging.WithOnly("Neg"))
		kit.Run(t, kit.Over(t, first, second), func(s *ops.Scope) { ops.Neg(s, ops.Neg(s, ops.Const(s, kit.M))) })
		kit.Equal(t, strings.Split(logging.Summarize(first, second).String(), "\n"), []string{
			"DEVICE  OP      CALLS  DECLINED  FAILED  TIME  BYTES",
			"CPU:0   Neg     2      0         0       2ms   32",
			"CPU:0   Upload  1      0         0       0s    16",
			"COPY:0  Neg     2      2         0       0s    0",
			"",
		})
		first.Reset()
		kit.Equal(t, logging.Summarize(first), nil)
	})
}

func traceOf(t *testing.T, devices ...*logging.Device) map[string][]kit.Span {
	var out bytes.Buffer
	kit.OK(t, logging.WriteTrace(&out, devices...))
	return kit.ReadTrace(t, out.Bytes())
}

func TestTheTimelineShowsWhoWaitedForWhom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		first, second := logging.New(slow(kit.CPU(t, 0), "Sum", 2)), logging.New(slow(kit.CPU(t, 1), "Sum", 7))
		kit.Run(t, kit.Over(t, first, second), func(s *ops.Scope) { parallel.Sum(s, parallel.Shard(s, kit.M)) })
		kit.Equal(t, traceOf(t, first, second), map[string][]kit.Span{
			"CPU:0": {
				{Name: "Upload", Category: "copy in"}, {Name: "Sum", Category: "op", End: 2},
				{Name: "AllReduce", Category: "collective", Start: 2, End: 7}, {Name: "wait for replica 1", Category: "wait", Start: 2, End: 7},
			},
			"CPU:1": {{Name: "Upload", Category: "copy in"}, {Name: "Sum", Category: "op", End: 7}, {Name: "AllReduce", Category: "collective", Start: 7, End: 7}},
		}, cmpopts.IgnoreFields(kit.Span{}, "Args"))
	})
}

func TestCallsThatOverlapOnOneDeviceGetTracksOfTheirOwn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log := logging.New(slow(kit.CPU(t, 0), "Iota", time.Second))
		kit.Run(t, kit.Over(t, log, log), func(s *ops.Scope) { ops.Iota(s, 1); ops.Iota(s, 1) })
		tracks := traceOf(t, log)
		kit.Equal(t, []int{len(tracks["CPU:0"]), len(tracks["CPU:0 (2)"])}, []int{2, 2})
	})
	kit.Equal(t, len(traceOf(t)), 0)
}

const hostile = "a\tb\n\x1b[31m\"</script>\u202e\xff"

var registerHostile = sync.OnceValue(func() error {
	alias := *kit.Must(customdevice.LookupOp("Alias"))
	alias.Name, alias.Attrs = hostile, map[string]customdevice.AttrKind{hostile: customdevice.AttrString}
	return customdevice.Register(alias)
})

func TestNamesStayPlainTextInEveryOutput(t *testing.T) {
	kit.OK(t, registerHostile())
	var logged bytes.Buffer
	log := logging.New(kit.CPU(t, 0), logging.WithName(customdevice.Name{Job: hostile, Type: hostile}),
		logging.WithOnly(hostile), logging.WithLogger(slog.New(slog.NewTextHandler(&logged, nil))))
	kit.Run(t, log, func(s *ops.Scope) { ops.Apply(s, hostile, customdevice.Attrs{hostile: hostile}, ops.Const(s, 1)) })
	_, row, _ := strings.Cut(logging.Summarize(log).String(), "\n")
	texts := []string{log.Record()[0].String(), row, logged.String()}
	for track, spans := range traceOf(t, log) {
		texts = append(texts, track, spans[0].Name)
	}
	kit.Equal(t, len(texts), 5)
	for _, text := range texts {
		if strings.ContainsAny(strings.TrimSuffix(text, "\n"), "\t\n\x1b\u202e\ufffd") || !strings.Contains(text, `a\tb\n\x1b[31m\"</script>\u202e\xff`) {
			t.Errorf("got %q", text)
		}
	}
}

func TestAFullRecordTakesNoMoreMemory(t *testing.T) {
	log := logging.New(kit.CPU(t, 0), logging.WithCapacity(1000))
	heapAfter := func(steps int) int64 {
		for range steps {
			kit.Run(t, log, func(s *ops.Scope) { ops.Sum(s, ops.Const(s, make([]float32, 1024)), 0) })
		}
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	empty, full, later := heapAfter(1), heapAfter(500), heapAfter(10_000)
	if full-empty > 1000*1024 || later-full > 64<<10 || len(log.Record()) != 1000 {
		t.Errorf("the heap went from %d to %d bytes, and then to %d", empty, full, later)
	}
}
