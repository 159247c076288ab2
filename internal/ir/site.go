package ir

import (
	"fmt"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/ccl"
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
	return nil, tensor.Errorf(tensor.FailedPrecondition, "replica %d of %d has no group here; if its collectives run in another process, nothing in this one may decline them, "+
		"so upgrade a worker that is older than the op", s.Replica, s.Replicas)
}

// member returns nil if the replica has none here.
func (s Site) member() *ccl.Comm { return (*ccl.Comm)(s.Group.Member(s.Replica)) }

// Alone reports whether a collective here would meet no other replica, and tell no hook.
func (s Site) Alone() bool {
	member := s.member()
	return s.Replicas <= 1 && (member == nil || member.Size() == 1 && !member.Hooked())
}

// Networked reports whether a collective here would meet a replica in another process.
func (s Site) Networked() bool { return s.member().Networked() }

// Label tells a collective from the step's others. Workers of different releases compare the text.
func (s Site) Label() string {
	label := fmt.Sprintf("call %d at %s", s.Index, s.Line)
	if s.Signature != "" {
		label += ", for " + s.Signature
	}
	return label
}
