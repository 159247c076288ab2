package cpu

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
)

// The races in this file last nanoseconds, so the tests go below the device's methods to meet them often.

func rounds(whole int) int {
	if testing.Short() {
		return whole / 20
	}
	return whole
}

// together calls f on two goroutines, at as nearly the same moment as it can.
func together(f func(side int)) {
	var both sync.WaitGroup
	var ready atomic.Int32
	for side := range 2 {
		both.Go(func() {
			ready.Add(1)
			for spins := 0; ready.Load() < 2; spins++ {
				if spins > 1<<16 {
					runtime.Gosched()
				}
			}
			f(side)
		})
	}
	both.Wait()
}

func TestAnAllocationThatIsRefusedDoesNotFailAnother(t *testing.T) {
	d := New(0, WithMemoryLimit(1<<20))
	together(func(side int) {
		for range rounds(100_000) {
			b, err := d.pool.get([]int{64, 2 << 20}[side], nil)
			b.release()
			if side == 0 && err != nil {
				t.Error(err)
				return
			}
		}
	})
}

func TestAPackedCopyGivesWayToTwoAllocationsAtOnce(t *testing.T) {
	const size = 4 << 10
	d := New(0, WithMemoryLimit(3*size))
	take := func(size int) *block {
		b, err := d.pool.get(size, nil)
		if err != nil {
			t.Error(err)
		}
		return b
	}
	weight := take(size)
	for i := 0; i < rounds(2000) && !t.Failed(); i++ {
		packed := take(2 * size)
		d.pool.packed.add(weight, packedCopy{block: packed})
		packed.release()
		var taken [2]*block
		together(func(side int) { taken[side] = take(size) })
		releaseAll(taken[:])
	}
}

func TestADeviceKnowsThePoolsOfUnionsThatAreMadeAtOnce(t *testing.T) {
	for range rounds(1000) {
		common, others := New(0), [2]*Device{New(1), New(2)}
		var pools [2]*pool
		together(func(side int) {
			pools[side] = unite([]customdevice.Device{common, others[side]}, []int{0, 1}).(*union).pool
		})
		if known := common.account.allPools(); !slices.Contains(known, pools[0]) || !slices.Contains(known, pools[1]) {
			t.Fatal("the device neither counts nor closes a pool that it pays for")
		}
	}
}
