package main

import "github.com/lockstep/lockstep/internal/even"

// A segment is a range of one member's input, or of the sum of all inputs.
type segment struct {
	source        int // a rank, or sumOfAll
	start, length int
}

const sumOfAll = -1

func lengthOf(segments []segment) (length int) {
	for _, s := range segments {
		length += s.length
	}
	return length
}

// A layout places one member in a collective. Its methods say what the member gives and gets.
type layout struct {
	rank, members int
	length        int // of the whole array, which has a part for each member
}

func (l layout) whole() int    { return l.length }
func (l layout) part() int     { return l.start(l.rank+1) - l.start(l.rank) }
func (l layout) previous() int { return (l.rank + l.members - 1) % l.members }

// start returns where a member's part begins.
func (l layout) start(rank int) int { return even.Start(l.length, l.members, rank) }

// partOf returns this member's part of a source.
func (l layout) partOf(source int) segment { return segment{source, l.start(l.rank), l.part()} }

func (l layout) sum() []segment          { return []segment{{sumOfAll, 0, l.length}} }
func (l layout) fromPrevious() []segment { return []segment{{l.previous(), 0, l.length}} }

func (l layout) fromRoot() []segment {
	if l.rank == benchRoot {
		return nil
	}
	return []segment{{benchRoot, 0, l.length}}
}

// joined returns every member's input, each of which is one part long.
func (l layout) joined() []segment {
	segments := make([]segment, l.members)
	for source, length := range even.Parts(l.length, l.members) {
		segments[source] = segment{source, 0, length}
	}
	return segments
}

// partOfEach returns this member's part of every member's input.
func (l layout) partOfEach() []segment {
	segments := make([]segment, l.members)
	for source := range segments {
		segments[source] = l.partOf(source)
	}
	return segments
}
