package ir

import (
	"bytes"
	"context"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/ccl"
)

// Where every replica's device has native collectives, each collective op begins with one vote: on whether to run it
// natively, or in the host's kernel. Other groups never vote, so their members may be of any release.

// VoteNative offers to run the described op natively, and reports whether all replicas have.
func (s Site) VoteNative(ctx context.Context, op string) (bool, error) {
	member := s.member()
	if member.Path() != ccl.Undecided {
		return false, nil
	}
	ballot := []byte(op + "\n")
	ballots, err := s.vote(ctx, ballot)
	if err != nil {
		return false, err
	}
	if bytes.Equal(ballots, bytes.Repeat(ballot, member.Size())) {
		return true, nil
	}
	member.SetPath(ccl.DecidedForHost)
	return false, nil
}

// VoteHost is how the host's kernel of a collective begins.
func (s Site) VoteHost(ctx context.Context) (err error) {
	switch member := s.member(); member.Path() {
	case ccl.Undecided:
		_, err = s.vote(ctx, nil)
	case ccl.DecidedForHost: // the device has voted already
		member.SetPath(ccl.Undecided)
	}
	return err
}

func (s Site) vote(ctx context.Context, ballot []byte) ([]byte, error) {
	return collective.AllGather(ctx, s.Group.Member(s.Replica), nil, ballot, collective.WithLabel("the path of "+s.Label()))
}
