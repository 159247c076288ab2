package ir

import (
	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/tensor"
)

// A Site is the part of a customdevice.Site that built-in kernels need.
type Site struct {
	Replica, Replicas int
	Group             *collective.Group
	Index             int
	Line, Signature   string
}

// Comm returns the replica's member of the group. A plain device gets a group of one.
func (s Site) Comm() (*collective.Comm, error) {
	if s.Group == nil && s.Replicas <= 1 {
		alone, err := collective.NewGroup(1)
		return alone.Member(0), err
	}
	if comm := s.Group.Member(s.Replica); comm != nil {
		return comm, nil
	}
	return nil, tensor.Errorf(tensor.FailedPrecondition, "replica %d of %d has no group here; if its collectives run in another process, nothing in this one may decline them", s.Replica, s.Replicas)
}
