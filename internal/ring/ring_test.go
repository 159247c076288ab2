package ring

import (
	"sync"
	"testing"
	"testing/synctest"
)

func TestItemsArriveInOrderAndDrainWaitsForThem(t *testing.T) {
	for _, capacity := range []int{1, 2, 7} {
		synctest.Test(t, func(t *testing.T) {
			r, seen := New[int](capacity, true), 0
			var consumer sync.WaitGroup
			consumer.Go(func() {
				for item := r.Peek(); item != nil; item = r.Peek() {
					if seen++; *item != seen {
						t.Errorf("got item %d, want %d", *item, seen)
					}
					r.Pop()
				}
			})
			r.Drain()
			for i := 1; i <= 3000; i++ {
				*r.Reserve() = i
				r.Push()
				if i%11 == 0 {
					if r.Drain(); seen != i || !r.Empty() {
						t.Fatalf("drained with %d of %d items seen", seen, i)
					}
				}
				if i%500 == 0 {
					synctest.Wait() // lets the consumer park
				}
			}
			r.Close()
			consumer.Wait()
		})
	}
}
