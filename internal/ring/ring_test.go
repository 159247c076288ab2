package ring

import (
	"slices"
	"sync"
	"testing"
	"testing/synctest"
)

func TestEachReaderGetsTheItemsInOrderAndDrainWaitsForAll(t *testing.T) {
	for _, capacity := range []int{1, 2, 7, 16} {
		for _, spins := range [][]bool{{true}, {true, false, true}} {
			synctest.Test(t, func(t *testing.T) {
				slots, seen := make([]int, capacity), make([]int, len(spins))
				r := New(slots, spins)
				var readers sync.WaitGroup
				for i := range spins {
					readers.Go(func() {
						for item := r.Reader(i).Peek(); item != nil; item = r.Reader(i).Peek() {
							seen[i]++
							if *item != seen[i] {
								t.Errorf("reader %d got item %d, want %d", i, *item, seen[i])
							}
							r.Reader(i).Pop()
						}
					})
				}
				r.Drain()
				for i := 1; i <= 1500; i++ {
					*r.Reserve() = i
					r.Push()
					if i%11 == 0 {
						r.Drain()
						if slices.Min(seen) != i || !r.Empty() || slices.Max(slots) != 0 {
							t.Fatalf("drained with %v of %d items seen, and slots %v", seen, i, slots)
						}
					}
					if i%500 == 0 {
						synctest.Wait() // lets the readers park
					}
				}
				r.Close()
				readers.Wait()
			})
		}
	}
}
