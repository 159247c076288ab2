// Package slab allocates small objects in batches, for paths where the allocator would cost more than the work.
package slab

// maxBatch bounds the memory that one long-lived object keeps alive.
const maxBatch = 32

// A Slab hands out zeroed Ts, which the garbage collector frees a batch at a time. It is not safe for concurrent use.
type Slab[T any] struct {
	spare []T
	batch int
}

// Take returns n new Ts.
func (s *Slab[T]) Take(n int) []T {
	if n > len(s.spare) {
		s.batch = min(2*s.batch+2, maxBatch)
		s.spare = make([]T, max(n, s.batch))
	}
	taken := s.spare[:n:n]
	s.spare = s.spare[n:]
	return taken
}
