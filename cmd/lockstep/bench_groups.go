package main

import (
	"context"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/launcher"
)

// groups is where the members of a benchmark come from.
type groups interface {
	// run has a group of so many call member, and returns once all have.
	run(ctx context.Context, members int, member func(context.Context, *collective.Comm) error) error
	// onThisMachine returns how many of a group's members may share this machine's memory.
	onThisMachine(members int) int
	// copiesOfOutput returns how many a member may hold at once.
	copiesOfOutput() int
}

// goroutineGroups meet in this process.
type goroutineGroups struct{}

func (goroutineGroups) run(ctx context.Context, members int, member func(context.Context, *collective.Comm) error) error {
	return collective.Run(ctx, members, member)
}

func (goroutineGroups) onThisMachine(members int) int { return members }

func (goroutineGroups) copiesOfOutput() int { return 1 }

// rankGroups are the first ranks of a job. Every rank calls run, whether or not it is among those.
type rankGroups struct{ job *collective.Comm }

func (g rankGroups) run(ctx context.Context, members int, member func(context.Context, *collective.Comm) error) error {
	if members == g.job.Size() {
		return member(ctx, g.job) // MPI's own all-reduce serves no subgroup
	}
	colour := 0
	if g.job.Rank() >= members {
		colour = -1
	}
	group, err := collective.Split(ctx, g.job, colour, g.job.Rank())
	if err != nil {
		return err
	}
	if group != nil {
		err := member(ctx, group)
		group.Leave(err)
		if err != nil {
			return err
		}
	}
	return collective.Barrier(ctx, g.job) // the others must not begin the next trial meanwhile
}

func (rankGroups) onThisMachine(members int) int {
	return min(members, max(launcher.Detect().LocalSize, 1))
}

// A receiver holds what arrives until its call takes it.
func (rankGroups) copiesOfOutput() int { return 2 }
