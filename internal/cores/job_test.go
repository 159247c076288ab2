package cores

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"go.uber.org/goleak"
)

func withTeam(t *testing.T, procs int) (context.Context, *Team) {
	t.Helper()
	old := runtime.GOMAXPROCS(procs)
	t.Cleanup(func() { runtime.GOMAXPROCS(old) })
	team := new(Team)
	t.Cleanup(team.End)
	return WithTeam(t.Context(), team), team
}

// spinners keeps goroutines in Help until the test ends.
func spinners(t *testing.T, n int) {
	var over atomic.Bool
	var all sync.WaitGroup
	for range n {
		all.Go(func() {
			for !over.Load() {
				Help()
				runtime.Gosched()
			}
		})
	}
	t.Cleanup(func() {
		over.Store(true)
		all.Wait()
	})
}

// together returns work that ends only once n goroutines are in it.
func together(n int) func(int) {
	var all sync.WaitGroup
	all.Add(n)
	return func(int) {
		all.Done()
		all.Wait()
	}
}

func TestATeamBringsAGoroutineForEachCoreAndLeavesNone(t *testing.T) {
	defer goleak.VerifyNone(t)
	ctx, team := withTeam(t, 24)
	Share(ctx, 24, together(24))
	team.End()
	if left := helpers.Load(); left != 0 {
		t.Errorf("%d helpers are left", left)
	}
	Share(ctx, 24, func(int) {})
	if started := helpers.Load(); started != 0 {
		t.Errorf("a team that has ended started %d helpers", started)
	}
}

func TestAnyNumberOfJobsCanBeOpen(t *testing.T) {
	var done atomic.Int32
	var jobs []*Job
	for range 100 {
		jobs = append(jobs, Offer(3, func(int) { done.Add(1) }))
	}
	for Help() {
	}
	if done.Load() != 300 {
		t.Errorf("a spinning goroutine did %d parts of 300", done.Load())
	}
	for _, j := range jobs {
		j.Finish()
	}
	if left := len(*open.Load()); left != 0 {
		t.Errorf("%d jobs are still open", left)
	}
}

func TestAPanicInAnyPartReachesTheOwner(t *testing.T) {
	ctx, _ := withTeam(t, 2)
	calls, meet := make([]int, 5), together(2)
	defer func() {
		if value := recover(); value != "broken" || !slices.Equal(calls, []int{1, 1, 1, 1, 1}) {
			t.Errorf("recovered %v after calls %v", value, calls)
		}
	}()
	Share(ctx, len(calls), func(part int) {
		calls[part]++
		if part < 2 {
			meet(part)
			panic("broken")
		}
	})
}

func TestALimitHoldsOverNestedJobsAndSpinners(t *testing.T) {
	for _, threads := range []int32{1, 2, 3} {
		ctx, _ := withTeam(t, 8)
		spinners(t, 2)
		ctx = WithLimit(WithLimit(ctx, int(threads)), 8)
		var inside, done atomic.Int32
		Share(ctx, 16, func(int) {
			Share(ctx, 16, func(int) {
				if now := inside.Add(1); now > threads {
					t.Errorf("%d goroutines are at work under a limit of %d", now, threads)
				}
				runtime.Gosched()
				inside.Add(-1)
				done.Add(1)
			})
		})
		if done.Load() != 256 {
			t.Errorf("%d parts of 256 were done", done.Load())
		}
	}
}

func TestAnOwnerParksWhileItsLastPartIsSlow(t *testing.T) {
	started, release := make(chan struct{}), make(chan struct{})
	j := Offer(1, func(int) {
		close(started)
		<-release
	})
	var both sync.WaitGroup
	both.Go(func() { Help() })
	<-started
	both.Go(j.Finish)
	for !j.parked.Load() {
		runtime.Gosched()
	}
	if j.left.Load() != 1 {
		t.Error("the part is done before its release")
	}
	close(release)
	both.Wait()
}

func TestHelpersEndUnderAClockThatStandsStill(t *testing.T) {
	spinners(t, 1)
	synctest.Test(t, func(t *testing.T) {
		ctx, team := withTeam(t, 4)
		Share(ctx, 8, func(int) { Share(ctx, 8, func(int) {}) })
		synctest.Wait()
		for team.size.Load() > 0 { // those that the spinner started are outside the bubble
			runtime.Gosched()
		}
	})
}

func TestProcessesOnOneMachineDivideItsCores(t *testing.T) {
	for _, c := range []struct {
		name        string
		placement   placement
		procs, want int
	}{
		{"alone", placement{neighbours: 1, own: 16, all: 16}, 16, 16},
		{"not bound", placement{neighbours: 4, own: 16, all: 16}, 16, 4},
		{"bound to cores of its own", placement{neighbours: 4, own: 4, all: 16}, 4, 4},
		{"bound to a socket", placement{neighbours: 4, own: 8, all: 16}, 8, 4},
		{"under one quota", placement{neighbours: 4, own: 64, all: 64}, 8, 2},
		{"more processes than cores", placement{neighbours: 5, own: 2, all: 2}, 2, 1},
		{"an unknown launcher's cores", placement{neighbours: 2, own: 8}, 8, 4},
		{"set by the user", placement{neighbours: 4, own: 16, all: 16, chosen: true}, 6, 6},
	} {
		if got := c.placement.share(c.procs); got != c.want {
			t.Errorf("%s: %d cores, want %d", c.name, got, c.want)
		}
	}
}

func TestThreadsBecomeFreeAsPartsAbreastFinish(t *testing.T) {
	ctx, _ := withTeam(t, 4)
	var free []int
	Abreast(WithLimit(ctx, 1), 5, func(inner context.Context, _ int) {
		unlimited := context.WithValue(inner, crewKey{}, crewOf(ctx))
		free = append(free, Free(unlimited))
	})
	if want := []int{1, 1, 2, 3, 4}; !slices.Equal(free, want) || Free(ctx) != 4 {
		t.Errorf("%v threads were free, and %d outside; want %v and 4", free, Free(ctx), want)
	}
}
