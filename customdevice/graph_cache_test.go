package customdevice_test

import (
	"io"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

func emptyGraph(name string) *customdevice.Graph {
	return kit.Must(customdevice.NewGraph(name, 1, nil, nil, nil))
}

func nameOf(g *customdevice.Graph) (string, error) { return g.Name(), nil }

func TestACacheGivesNoticeOfEachDroppedGraphOnce(t *testing.T) {
	var dropped []string // which the race detector shows to be this goroutine's alone
	cache := customdevice.NewGraphCache(func(name string) { dropped = append(dropped, name) })
	kept := emptyGraph("kept")
	kit.Equal(t, kit.Must(cache.Get(kept, nameOf)), "kept")
	kit.Equal(t, kit.Must(cache.Get(emptyGraph("dropped"), nameOf)), "dropped")
	kit.Eventually(t, "the notice came", func() bool {
		runtime.GC()
		cache.Sweep()
		return slices.Contains(dropped, "dropped")
	})
	kit.Equal(t, dropped, []string{"dropped"})
	cache.Close()
	cache.Close()
	kit.Equal(t, dropped, []string{"dropped", "kept"})
	_, err := cache.Get(kept, nameOf)
	kit.Error(t, err, tensor.FailedPrecondition, "closed")
}

func TestACacheCompilesOnceAndRemembersOnlyADecline(t *testing.T) {
	cache := customdevice.NewGraphCache[string](nil)
	defer cache.Close()
	for outcome, want := range map[error]int32{nil: 1, customdevice.ErrDeclined: 1, io.EOF: 8} {
		g := emptyGraph("g")
		var compiled atomic.Int32
		var lanes sync.WaitGroup
		for range 8 {
			lanes.Go(func() {
				_, err := cache.Get(g, func(*customdevice.Graph) (string, error) { compiled.Add(1); return "", outcome })
				kit.Error(t, err, outcome)
			})
		}
		lanes.Wait()
		kit.Equal(t, compiled.Load(), want)
	}
	_, err := cache.Get(nil, nameOf)
	kit.Error(t, err, tensor.InvalidArgument, "needs a graph")
}
