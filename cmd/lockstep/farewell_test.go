package main

import (
	"errors"
	"strings"
	"sync"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

func TestTheJobsOneErrorIsItsCauseAndNotWhatThatDidToRank0(t *testing.T) {
	for _, ends := range [][]error{
		{tensor.Errorf(tensor.InvalidArgument, "the processes must agree on which step they are in"), errInterrupted},
		{tensor.Errorf(tensor.Canceled, "member 1 gave up"), errors.New("an id is out of range")},
		{tensor.Errorf(tensor.Aborted, "member 1 failed"), errors.New("an id is out of range")},
	} {
		var log strings.Builder
		var ranks sync.WaitGroup
		for rank, transport := range testutil.MemoryTransports(len(ends)) {
			ranks.Go(func() {
				kit.Equal(t, errors.Is(sayFarewell(t.Context(), transport, ends[rank], &log), errReported), true)
				kit.OK(t, transport.Close())
			})
		}
		ranks.Wait()
		kit.Equal(t, log.String(), "lockstep: rank 1: "+ends[1].Error()+"\n")
	}
}
