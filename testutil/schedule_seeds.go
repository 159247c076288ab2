package testutil

import (
	"math/rand/v2"
	"slices"
	"time"
)

// A seed holds its delays in the low digits, and above them 0 or the number of a crash point. Users keep seeds in their
// tests, so what one means must not change.
const seedsPerCrash = 1000

// crashPoint numbers the calls of all members, from 1.
func crashPoint(size, rank, call int) uint64 { return uint64(1 + call*size + rank) }

// seededDelay is seldom the same twice, so that one goroutine runs at a time. A member's event -1 is its start, and its
// nth call lies between events 2n and 2n+1.
func seededDelay(seed uint64, size, rank, event int) time.Duration {
	random := rand.New(rand.NewPCG(seed, uint64(event+1)*uint64(size)+uint64(rank)))
	return time.Duration(random.Int64N(int64(time.Second)))
}

// seeds returns the schedules that follow that of seed 0, which made the given calls.
func (c scheduleConfig) seeds(first callLog) []uint64 {
	if c.only != nil {
		return c.only
	}
	var seeds []uint64
	for seed := 1; seed < c.count; seed++ {
		seeds = append(seeds, uint64(seed))
	}
	calls := slices.Concat(first...)
	for _, i := range sampleCalls(calls, c.crashes) {
		delays := uint64(c.count-1+i) % seedsPerCrash
		seeds = append(seeds, crashPoint(len(first), calls[i].Member, calls[i].number)*seedsPerCrash+delays)
	}
	return seeds
}

// sampleCalls returns the indices of up to count calls, in order. It prefers the last call of each site, since each has
// its own handling of errors, and a later call would fail too and hide a lapse in it.
func sampleCalls(calls []*loggedCall, count int) []int {
	var last, others []int
	seen := map[callSite]bool{}
	for i, call := range slices.Backward(calls) {
		if seen[call.site()] {
			others = append(others, i)
		} else {
			last = append(last, i)
		}
		seen[call.site()] = true
	}
	rand.New(rand.NewPCG(0, 0)).Shuffle(len(others), func(i, j int) { others[i], others[j] = others[j], others[i] })
	sample := slices.Concat(last, others)[:min(count, len(calls))]
	slices.Sort(sample)
	return sample
}
