package main

import (
	"context"
	"fmt"
	"runtime/debug"
	"slices"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/machine"
	"github.com/lockstep/lockstep/tensor"
)

// A sweep runs some collectives over member counts and sizes.
type sweep struct {
	cmd    *cobra.Command
	flags  *collectiveFlags
	names  []string
	counts []int
	groups groups
}

// sweepsByType has one for each value of --dtype.
var sweepsByType = map[string]func(context.Context, sweep) error{
	"float16":  sweepOf(func(n int) tensor.F16 { return tensor.NewF16(float32(n)) }),
	"bfloat16": sweepOf(func(n int) tensor.BF16 { return tensor.NewBF16(float32(n)) }),
	"float32":  sweepOf(func(n int) float32 { return float32(n) }),
	"float64":  sweepOf(func(n int) float64 { return float64(n) }),
	"int8":     sweepOf(func(n int) int8 { return int8(n) }),
	"uint8":    sweepOf(func(n int) uint8 { return uint8(n) }),
	"int32":    sweepOf(func(n int) int32 { return int32(n) }),
	"int64":    sweepOf(func(n int) int64 { return int64(n) }),
}

func (s sweep) run(ctx context.Context) error { return sweepsByType[s.flags.dtype](ctx, s) }

func sweepOf[T tensor.Element](p pattern[T]) func(context.Context, sweep) error {
	return func(ctx context.Context, s sweep) error {
		trials := planTrials(s, p)
		for _, t := range slices.Backward(trials) { // so that an error names the largest size
			if err := checkMemory(s.groups, t); err != nil {
				return err
			}
		}
		return runTrials(ctx, s, trials)
	}
}

func planTrials[T tensor.Element](s sweep, p pattern[T]) (trials []trial[T]) {
	elementSize := tensor.DTypeOf[T]().Size()
	for _, bench := range collectiveBenches[T]() {
		if !slices.Contains(s.names, bench.name) {
			continue
		}
		lengths := s.flags.lengths(elementSize)
		if bench.noData {
			lengths = []int{0}
		}
		for _, members := range s.counts {
			for _, length := range lengths {
				trials = append(trials, trial[T]{bench, p, members, length, s.flags.iterationsFor(length * elementSize)})
			}
		}
	}
	return trials
}

// checkMemory refuses a trial whose buffers would leave the machine less than a quarter of its memory. Allocating them
// proves nothing, since the system grants more than it has, and kills the process that then uses it.
func checkMemory[T tensor.Element](g groups, t trial[T]) error {
	elements := 0.0 // an int could overflow
	for rank := range g.onThisMachine(t.members) {
		l := t.layoutOf(rank) // no member holds more than one of a lower rank
		elements += float64(t.input(l))
		elements += float64(g.copiesOfOutput()) * float64(lengthOf(t.output(l)))
	}
	needed := elements * float64(tensor.DTypeOf[T]().Size())
	usable := 0.75 * float64(machine.Memory())
	if needed > usable {
		return fmt.Errorf("%v needs %.0f MiB on this machine, which can spare %.0f; give smaller sizes or fewer members",
			t, needed/(1<<20), usable/(1<<20))
	}
	return nil
}

func runTrials[T tensor.Element](ctx context.Context, s sweep, trials []trial[T]) error {
	for i, t := range trials {
		debug.FreeOSMemory() // checkMemory counts on the last trial's buffers being gone
		var row collectiveRow
		err := s.groups.run(ctx, t.members, func(ctx context.Context, c *collective.Comm) error {
			measured, err := t.measure(ctx, c)
			if c.Rank() == 0 { // the output of every other rank is discarded
				row = measured
			}
			return err
		})
		if err != nil {
			return fmt.Errorf("%v: %w", t, err)
		}
		if i == 0 {
			if err := printHeader(s.cmd, row); err != nil {
				return err
			}
		}
		if err := printResult(s.cmd, row); err != nil {
			return err
		}
	}
	return nil
}
