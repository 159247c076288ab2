package spin

import (
	"slices"
	"sync"
	"sync/atomic"
	"testing"
)

func TestASpinningGoroutineTakesPartsAndItsPanicReachesTheOwner(t *testing.T) {
	var over atomic.Bool
	var helper sync.WaitGroup
	defer helper.Wait()
	defer over.Store(true)
	helper.Go(func() {
		for !over.Load() {
			Until(over.Load)
		}
	})
	var both sync.WaitGroup
	both.Add(2)
	calls := make([]int, 5)
	defer func() {
		if value := recover(); value != "broken" || !slices.Equal(calls, []int{1, 1, 1, 1, 1}) {
			t.Errorf("recovered %v after calls %v", value, calls)
		}
	}()
	Share(len(calls), func(part int) {
		if calls[part]++; part < 2 {
			both.Done()
			both.Wait() // only a second goroutine can end this
			panic("broken")
		}
	})
}
