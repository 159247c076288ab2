package testutil

import (
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
)

const (
	maxCheckedSize     = 1024    // so that sums stay exact in float32
	maxCheckedElements = 1 << 28 // over all inputs of a case
	largeElements      = 1 << 17 // over all inputs of the large case
)

var defaultSizes = []int{1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 16, 17}

type collectiveConfig struct {
	scheduleConfig
	sizes, lengths, roots []int // nil for the defaults
}

// A CollectiveOption configures [CheckCollective]. Any [ScheduleOption] is also a CollectiveOption.
type CollectiveOption interface{ apply(*collectiveConfig) }

type caseOption func(*collectiveConfig)

func (o caseOption) apply(c *collectiveConfig) { o(c) }

func (o ScheduleOption) apply(c *collectiveConfig) {
	if o != nil {
		o(&c.scheduleConfig)
	}
}

// WithGroupSizes sets the numbers of members, each from 1 to 1,024. The default is 1 to 9, 13, 16 and 17.
func WithGroupSizes(sizes ...int) CollectiveOption {
	return caseOption(func(c *collectiveConfig) { c.sizes = ascending(sizes) })
}

// WithLengths sets the numbers of elements in each member's input. For n members, the default is 0, 1, n-1, n, n+1, 2n,
// 3n-1, 101, and a large one of about 131,072/n.
func WithLengths(lengths ...int) CollectiveOption {
	return caseOption(func(c *collectiveConfig) { c.lengths = ascending(lengths) })
}

// WithRoots sets the roots, for a definition that has one. Each is tried in the groups that have such a rank. The
// default is the first two ranks, the middle one and the last.
func WithRoots(roots ...int) CollectiveOption {
	return caseOption(func(c *collectiveConfig) { c.roots = ascending(roots) })
}

// ascending returns each value once, in a new slice that is never nil.
func ascending(values []int) []int {
	sorted := append([]int{}, values...)
	slices.Sort(sorted)
	return slices.Compact(sorted)
}

func (c *collectiveConfig) check(d Definition) error {
	if !d.valid() {
		return invalid.Argument("%v is not a definition; use one such as testutil.AllReduce", d)
	}
	if len(c.sizes) == 0 || c.sizes[0] < 1 || slices.Max(c.sizes) > maxCheckedSize {
		return invalid.Argument("the group sizes are %v; give at least one, each from 1 to %d", c.sizes, maxCheckedSize)
	}
	largest := slices.Max(c.sizes)
	longest := maxCheckedElements / largest
	if c.lengths != nil && !allWithin(c.lengths, longest) {
		return invalid.Argument("the lengths are %v; give at least one, each from 0 to %d", c.lengths, longest)
	}
	if c.roots != nil && !d.rooted() {
		return invalid.Argument("WithRoots does not apply, since %v has no root", d)
	}
	if c.roots != nil && !allWithin(c.roots, largest-1) {
		return invalid.Argument("the roots are %v; give at least one, each from 0 to %d", c.roots, largest-1)
	}
	return nil
}

func allWithin(sorted []int, highest int) bool {
	return len(sorted) > 0 && sorted[0] >= 0 && sorted[len(sorted)-1] <= highest
}

func (c *collectiveConfig) lengthsFor(size int) []int {
	if c.lengths != nil {
		return c.lengths
	}
	return ascending([]int{0, 1, size - 1, size, size + 1, 2 * size, 3*size - 1, 101, largeElements/size + 3})
}

func (c *collectiveConfig) rootsFor(d Definition, size int) []int {
	if !d.rooted() {
		return []int{0}
	}
	roots := slices.Clone(c.roots)
	if roots == nil {
		roots = ascending([]int{0, 1, size / 2, size - 1})
	}
	return slices.DeleteFunc(roots, func(root int) bool { return root >= size })
}

// cases returns all cases, smallest first.
func (c *collectiveConfig) cases(d Definition) (cases []collectiveCase) {
	for _, size := range c.sizes {
		for _, length := range c.lengthsFor(size) {
			for _, root := range c.rootsFor(d, size) {
				cases = append(cases, collectiveCase{d, size, length, root})
			}
		}
	}
	return cases
}

// scheduledCases returns a case of each size to try schedules on: if it can, the shortest in which no part is empty.
func (c *collectiveConfig) scheduledCases(d Definition) (cases []collectiveCase) {
	for _, size := range c.sizes {
		lengths, roots := c.lengthsFor(size), c.rootsFor(d, size)
		if len(roots) == 0 {
			continue
		}
		longer, _ := slices.BinarySearch(lengths, size+1)
		cases = append(cases, collectiveCase{d, size, lengths[min(longer, len(lengths)-1)], roots[len(roots)-1]})
	}
	return cases
}

// failed says which case an error is about, and how to run it alone.
func (c collectiveCase) failed(err error) error {
	name := fmt.Sprintf("%v of length %d in a group of %d", c.definition, c.length, c.size)
	options := fmt.Sprintf("testutil.WithGroupSizes(%d), testutil.WithLengths(%d)", c.size, c.length)
	if c.definition.rooted() {
		name += fmt.Sprintf(" with root %d", c.root)
		options += fmt.Sprintf(", testutil.WithRoots(%d)", c.root)
	}
	return fmt.Errorf("%s: %w\nrun only this case with %s", name, err, options)
}
