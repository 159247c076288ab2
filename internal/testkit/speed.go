package testkit

import (
	"slices"
	"testing"
	"time"

	"github.com/lockstep/lockstep/train"
)

// StepsPerSecond runs a job, and times the steps after the first few.
func StepsPerSecond(b *testing.B, job train.Job, warmUp int) float64 {
	var start time.Time
	job.AfterStep = func(p train.Progress) error {
		if p.Steps == warmUp {
			start = time.Now()
		}
		return nil
	}
	return float64(Must(train.Fit(b.Context(), job)).Steps-warmUp) / time.Since(start).Seconds()
}

// ReportExamplesPerSecond times as many steps of a job as -benchtime gives, after the peers' three to warm up.
func ReportExamplesPerSecond(b *testing.B, job train.Job, batch int) {
	const warmUp = 3
	job.Steps = warmUp + b.N
	b.ReportMetric(float64(batch)*StepsPerSecond(b, job, warmUp), "examples/s")
	b.ReportMetric(0, "ns/op")
}

// Ratios lets the turns alternate, so that a busy machine slows them alike. It returns the median of each one's speed
// over the first one's.
func Ratios(b *testing.B, turns ...func() (speed float64)) (medians []float64) {
	ratios := make([][]float64, len(turns))
	for b.Loop() {
		first := turns[0]()
		ratios[0] = append(ratios[0], 1)
		for i, turn := range turns[1:] {
			ratios[i+1] = append(ratios[i+1], turn()/first)
		}
	}
	for _, all := range ratios {
		slices.Sort(all)
		medians = append(medians, all[len(all)/2])
	}
	return medians
}
