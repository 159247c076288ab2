package testutil

import (
	"context"
	"fmt"
	"slices"
	"testing"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/invalid"
)

const (
	defaultCollectiveSchedules = 3

	// Unless told otherwise, a case gets as many crashes as crashBudget calls pay for, and at least fewestCrashes.
	budgetedCrashes = -1
	crashBudget     = 1000
	fewestCrashes   = 4
)

type checkedElement interface {
	float32 | float64 | int32 | int64
}

// CheckCollective tests an algorithm for a standard collective against its definition, and returns an error for the
// smallest case that fails. The error says whose contribution is missing, counted twice or misplaced in which element,
// and traces that contribution to a line of the algorithm.
//
// The algorithm is called for each member, and returns that member's result. It owns src, so it may work in place. The
// root is 0 for a collective that has none. Inputs are small integers, whose sums are exact in any order.
//
// Every combination of group size, length and root is tried. Calls made with [collective.Start] are held back until
// they are waited for, which exposes a buffer that is written or read too soon. Then one case of each size runs under
// seeded delays, and with a failure at a sample of its calls: once as a crash, and once as an error for that member
// alone. That member must return an error or try again, and a member that returns no error must have the right result.
// All runs use a fake clock, under the rules of [CheckSchedules].
func CheckCollective[T float32 | float64 | int32 | int64](t *testing.T, definition Definition, algorithm func(ctx context.Context, c *collective.Comm, src []T, root int) ([]T, error), options ...CollectiveOption) error {
	if t == nil || algorithm == nil {
		return invalid.Argument("CheckCollective needs a test and an algorithm")
	}
	config := collectiveConfig{sizes: defaultSizes, scheduleConfig: scheduleConfig{count: defaultCollectiveSchedules, crashes: budgetedCrashes}}
	for _, option := range options {
		if option != nil {
			option.apply(&config)
		}
	}
	if err := config.check(definition); err != nil {
		return err
	}
	for _, c := range config.cases(definition) {
		if err := (caseCheck[T]{c, t, algorithm}).checkResults(); err != nil {
			return c.failed(err)
		}
	}
	for _, c := range config.scheduledCases(definition) {
		if err := (caseCheck[T]{c, t, algorithm}).checkSchedules(config.scheduleConfig); err != nil {
			return c.failed(err)
		}
	}
	return nil
}

// A caseCheck checks an algorithm in one case.
type caseCheck[T checkedElement] struct {
	collectiveCase
	t         *testing.T
	algorithm func(context.Context, *collective.Comm, []T, int) ([]T, error)
}

// input returns an element's value, from 1 to 10,007. Cubing permutes the residues of this prime, so values differ, and
// unlike a ramp it leaves few sums equal by accident.
func (c collectiveCase) input(e inputElement) int {
	const prime = 10007
	n := (e.index*c.size + e.member + 2) % prime
	return n*n%prime*n%prime + 1
}

// program returns the algorithm as a program on the given inputs.
func (c caseCheck[T]) program(input func(inputElement) int) groupProgram[[]T] {
	member := func(ctx context.Context, comm *collective.Comm) ([]T, error) {
		src := make([]T, c.length)
		for i := range src {
			src[i] = T(input(inputElement{comm.Rank(), i}))
		}
		result, err := c.algorithm(ctx, comm, src, c.root)
		if err != nil {
			return nil, err
		}
		// The input is the caller's again, and the result is due now, whatever is still in the background.
		result = slices.Clone(result)
		clear(src)
		return result, nil
	}
	return groupProgram[[]T]{t: c.t, size: c.size, member: member}
}

func (c caseCheck[T]) checkResults() error {
	p := c.program(c.input)
	r := p.runHeld(schedule{})
	err := r.failure()
	wrong := c.firstWrong(r)
	if err == nil && wrong == nil {
		return r.misuse
	}
	if r.hang != nil {
		return err
	}
	if misuse := p.misusedBuffer(r); misuse != nil {
		return misuse
	}
	if err != nil {
		return err
	}
	return c.explain(r, wrong)
}

func (c caseCheck[T]) checkSchedules(config scheduleConfig) error {
	p := c.program(c.input)
	first := p.run(schedule{})
	if err := c.checkRun(first, first.log); err != nil {
		return err
	}
	if config.crashes == budgetedCrashes {
		calls := len(slices.Concat(first.log...))
		config.crashes = max(crashBudget/max(calls, 1), fewestCrashes)
	}
	for _, seed := range config.seeds(first.log) {
		r := p.run(schedule{seed: seed})
		if err := c.checkRun(r, first.log); err != nil {
			return err
		}
		if r.injected == nil {
			continue
		}
		// After a crash the later calls fail too, which hides an error that was dropped.
		if err := c.checkRun(p.run(schedule{seed: seed, oneSided: true}), first.log); err != nil {
			return err
		}
	}
	return nil
}

// checkRun judges a run, given the calls of one in which none failed.
func (c caseCheck[T]) checkRun(r *groupRun[[]T], usual callLog) error {
	err := r.failure()
	if err == nil {
		err = r.ignoredInjection(usual)
	}
	if err == nil && !r.chained {
		if wrong := c.firstWrong(r); wrong != nil {
			err = c.explain(r, wrong)
		}
	}
	if err != nil {
		return fmt.Errorf("with %s: %w", r.describe(), err)
	}
	return nil
}

// A wrongResult is the first place where a member's result departs from the definition.
type wrongResult struct {
	member  int
	element int // wrongLength, if that is what is wrong
	want    int
}

const wrongLength = -1

// firstWrong checks the results of the members that reported no error.
func (c caseCheck[T]) firstWrong(r *groupRun[[]T]) *wrongResult {
	var want []int
	for rank, result := range r.results {
		if r.errs[rank] != nil || !c.hasResult(rank) {
			continue
		}
		if length := c.resultLength(rank); len(result) != length {
			return &wrongResult{rank, wrongLength, length}
		}
		if want == nil || definitions[c.definition].divides {
			want = c.result(rank)
		}
		for i, got := range result {
			if got != T(want[i]) {
				return &wrongResult{rank, i, want[i]}
			}
		}
	}
	return nil
}

// result returns what the definition gives a member.
func (c collectiveCase) result(rank int) []int {
	result := make([]int, c.resultLength(rank))
	var terms []inputElement
	for i := range result {
		terms = c.terms(terms[:0], rank, i)
		for _, term := range terms {
			result[i] += c.input(term)
		}
	}
	return result
}
