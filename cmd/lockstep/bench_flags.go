package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/collective"
)

// mostGoroutines bounds a group in one process, whose bookkeeping grows as the square of its members.
const mostGoroutines = 1024

// standardSizes are those of the peers in bench/, whose scripts rely on them.
var standardSizes = []int{4, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20}

// collectiveFlags are zero where a flag is not given, unless addTo has a default for it.
type collectiveFlags struct {
	minBytes, maxBytes byteSize
	factor             int
	dtype              string
	members            memberCounts
	iterations         int
	ranks              rankFlags
	secure             tlsFlags
}

// collectiveCommands returns one for each collective, and one for all.
func collectiveCommands() (commands []*cobra.Command) {
	var names []string
	for _, bench := range collectiveBenches[float32]() {
		commands = append(commands, collectiveCommand(bench.name, "Time "+bench.summary, bench.name))
		names = append(names, bench.name)
	}
	return append(commands, collectiveCommand("collectives", "Time every collective", names...))
}

func collectiveCommand(use, short string, names ...string) *cobra.Command {
	var f collectiveFlags
	cmd := &cobra.Command{
		Use:   use,
		Short: short,
		RunE:  func(cmd *cobra.Command, _ []string) error { return f.run(cmd, names) },
	}
	f.addTo(cmd)
	return cmd
}

// addTo gives a flag the letter that it has in nccl-tests.
func (f *collectiveFlags) addTo(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.VarP(&f.minBytes, "min-bytes", "b", "the first size, such as 4K or 1MiB (default one element)")
	flags.VarP(&f.maxBytes, "max-bytes", "e", "the size not to pass (default 64M, or --min-bytes if that is more)")
	flags.IntVarP(&f.factor, "factor", "f", 0, "from each size to the next (default 2; with no flag for sizes they are 4, 4K, 64K, 1M, 16M and 64M)")
	flags.StringVarP(&f.dtype, "dtype", "d", "float32", "the element `type`: "+oneOf(sweepsByType))
	flags.Var(&f.members, "members", "the numbers of members, such as 2,4,8 (default 2, or all the ranks of a job)")
	flags.IntVarP(&f.iterations, "iterations", "n", 0, "calls in each timed round (default from 2000 down to 3, by size)")
	f.ranks.addTo(cmd, "run among")
	f.secure.addTo(cmd)
}

func (f *collectiveFlags) rules() []rule {
	fits := f.ranks.isRank() || slices.Max(f.members.or(1)) <= mostGoroutines
	rules := append(f.ranks.rules(),
		rule{"members", fits, fmt.Sprintf("at most %d in one process", mostGoroutines)},
		rule{"max-bytes", f.maxBytes >= f.minBytes, fmt.Sprintf("at least --min-bytes, which is %d", f.minBytes)},
		rule{"factor", f.factor >= 2, "at least 2"},
		rule{"dtype", sweepsByType[f.dtype] != nil, oneOf(sweepsByType)},
		rule{"iterations", f.iterations >= 1, "at least 1"},
	)
	for _, flag := range []string{"join-timeout", "tls-cert", "tls-key", "tls-ca"} {
		rules = append(rules, rule{flag, f.ranks.tcp, "given with --tcp"})
	}
	return rules
}

func (f *collectiveFlags) run(cmd *cobra.Command, names []string) error {
	if err := checkRules(cmd, f.rules()); err != nil {
		return err
	}
	if !f.ranks.isRank() {
		return sweep{cmd, f, names, f.members.or(2), goroutineGroups{}}.run(cmd.Context())
	}
	return f.ranks.asRank(cmd, &f.secure, func(transport collective.Transport) error {
		size := transport.Size()
		counts := f.members.or(size)
		if most := slices.Max(counts); most > size {
			return fmt.Errorf("--members asks for %d ranks, but the job has %d; start more, or ask for fewer", most, size)
		}
		var options []collective.Option
		if slices.Min(counts) < size { // a rank that sits out a trial waits for as long as that takes
			const never = 365 * 24 * time.Hour
			options = append(options, collective.WithStallWarning(never, nil), collective.WithTimeout(never))
		}
		member := func(ctx context.Context, job *collective.Comm) error {
			return sweep{cmd, f, names, counts, rankGroups{job}}.run(ctx)
		}
		return collective.RunOver(cmd.Context(), []collective.Transport{transport}, member, options...)
	})
}

// lengths returns each size in elements, rounded up.
func (f *collectiveFlags) lengths(elementSize int) (lengths []int) {
	for _, bytes := range f.sizes(elementSize) {
		lengths = append(lengths, (bytes+elementSize-1)/elementSize)
	}
	return slices.Compact(lengths)
}

func (f *collectiveFlags) sizes(elementSize int) []int {
	if f.minBytes == 0 && f.maxBytes == 0 && f.factor == 0 {
		return standardSizes
	}
	size := cmp.Or(int(f.minBytes), elementSize)
	limit := cmp.Or(int(f.maxBytes), slices.Max(standardSizes))
	factor := cmp.Or(f.factor, 2)
	sizes := []int{size}
	for size <= limit/factor {
		size *= factor
		sizes = append(sizes, size)
	}
	return sizes
}

// iterationsFor depends on no clock, so that all ranks agree. At the standard sizes it gives what the peers use.
func (f *collectiveFlags) iterationsFor(bytes int) int {
	switch {
	case f.iterations > 0:
		return f.iterations
	case bytes <= 64<<10:
		return 2000
	case bytes <= 1<<20:
		return 100
	case bytes < 16<<20:
		return 20
	}
	return 3
}
