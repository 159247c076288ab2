package cores

import (
	"context"
	"sync/atomic"
)

// A crew is who may work on the jobs of a context.
type crew struct {
	team  *Team  // nil outside a step, where only goroutines that are spinning help
	limit *limit // nil for none
}

type crewKey struct{}

func crewOf(ctx context.Context) crew {
	c, _ := ctx.Value(crewKey{}).(crew)
	return c
}

// WithTeam returns a context whose jobs the team helps with.
func WithTeam(ctx context.Context, t *Team) context.Context {
	return context.WithValue(ctx, crewKey{}, crew{t, crewOf(ctx).limit})
}

// WithLimit returns a context whose jobs are worked on by at most so many goroutines at a time, the owner included.
func WithLimit(ctx context.Context, threads int) context.Context {
	c := crewOf(ctx)
	if c.limit != nil && c.limit.threads <= threads {
		return ctx
	}
	return context.WithValue(ctx, crewKey{}, crew{c.team, &limit{threads: max(threads, 1)}})
}

// Threads returns how many goroutines can work on a job of the context. It says how finely work is worth cutting, so it
// must have no bearing on a result.
func Threads(ctx context.Context) int { return crewOf(ctx).threads() }

type abreastKey struct{}

// Abreast is [Share] for parts that each keep a core busy for long, and that share work of their own.
func Abreast(ctx context.Context, parts int, work func(ctx context.Context, part int)) {
	unfinished := new(atomic.Int32)
	unfinished.Store(int32(parts))
	inner := context.WithValue(ctx, abreastKey{}, unfinished)
	Share(ctx, parts, func(part int) {
		defer unfinished.Add(-1)
		work(inner, part)
	})
}

// Free is [Threads] less those that the other parts of an [Abreast] need at the moment. It is for work that cutting makes larger.
func Free(ctx context.Context) int {
	others := 0
	if unfinished, ok := ctx.Value(abreastKey{}).(*atomic.Int32); ok {
		others = int(unfinished.Load()) - 1
	}
	return max(Threads(ctx)-others, 1)
}

func (c crew) threads() int {
	if c.limit != nil {
		return min(c.limit.threads, Count())
	}
	return Count()
}

// A limit bounds the goroutines that have joined some jobs. A nil one admits all.
type limit struct {
	threads int
	joined  atomic.Int32
}

func (l *limit) enter() bool {
	if l == nil {
		return true
	}
	joined := l.joined.Load()
	return int(joined)+1 < l.threads && l.joined.CompareAndSwap(joined, joined+1)
}

func (l *limit) leave() {
	if l != nil {
		l.joined.Add(-1)
	}
}
