package main

import (
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

// Inputs are the whole numbers from 1 to patternPeriod, over and over. Every element type holds them, and float32 holds
// any group's sums of them, so results are exact in any order of additions. The period is a prime, so that a misplaced
// chunk shows.
const (
	patternPeriod = 251
	patternShift  = 37 // from each member's input to the next one's
)

// patternAt returns an element of a member's input, or of the sum of all.
func patternAt(source, index, members int) int {
	if source != sumOfAll {
		return 1 + (index+patternShift*source)%patternPeriod
	}
	sum := 0
	for rank := range members {
		sum += patternAt(rank, index, members)
	}
	return sum
}

// A pattern gives the inputs an element type. It rounds or wraps a number as that type's sums do.
type pattern[T tensor.Element] func(int) T

// cycle returns the values that a segment repeats.
func (p pattern[T]) cycle(s segment, members int) []T {
	values := make([]T, min(s.length, patternPeriod))
	for i := range values {
		values[i] = p(patternAt(s.source, s.start+i, members))
	}
	return values
}

func (p pattern[T]) fill(input []T, l layout) {
	cycle := p.cycle(segment{l.rank, 0, len(input)}, l.members)
	for chunk := range slices.Chunk(input, patternPeriod) {
		copy(chunk, cycle)
	}
}

// check compares every element of a result with its definition.
func (p pattern[T]) check(result []T, definition []segment, members int) error {
	if want := lengthOf(definition); len(result) != want {
		return fmt.Errorf("the result has %d elements, not %d", len(result), want)
	}
	offset := 0
	for _, s := range definition {
		cycle := p.cycle(s, members)
		for i, got := range result[offset:][:s.length] {
			if want := cycle[i%patternPeriod]; got != want {
				return fmt.Errorf("element %d of the result is %v, not %v", offset+i, got, want)
			}
		}
		offset += s.length
	}
	return nil
}
