package main

import (
	"os"
	"testing"

	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
)

func TestItLearnsAPattern(t *testing.T) {
	kit.Equal(t, kit.Must(run(t.Context(), []byte("aébéc"), 40, 5)), "aébéc")
}

func TestTextMayBeInAnyUsualEncoding(t *testing.T) {
	for _, data := range []string{"é!", "\ufeffé!", "\xe9!", "\xff\xfe\xe9\x00!\x00", "\xfe\xff\x00\xe9\x00!"} {
		kit.Equal(t, string(decode([]byte(data))), "é!")
	}
}

func BenchmarkTracing(b *testing.B) {
	turn := func(eager bool) func() float64 {
		text := kit.Must(newText(kit.Must(os.ReadFile("main.go"))))
		_, job, err := newJob(b.Context(), kit.Over(b, cpu.Devices(2)...), text, 40)
		kit.OK(b, err)
		job.Eager = eager
		return func() float64 { return kit.StepsPerSecond(b, job, 9) }
	}
	b.ReportMetric(kit.Ratios(b, turn(true), turn(false))[1], "traced/eager")
}
