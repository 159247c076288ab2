package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/tensor"
)

// errReported ends the command with a failure that has been printed already, perhaps by another process.
var errReported = errors.New("the job has failed")

// A blame says how well a rank's end explains the job's. A farewell is that byte, and then the text of the error.
type blame byte

const (
	succeeded blame = iota
	followed        // another's end
	cutOff          // from another rank
	failed
	interrupted // by a signal; the other ranks' errors may only follow from that
	lost
)

type ending struct {
	blame blame
	text  string
}

func endingOf(err error) ending {
	switch {
	case err == nil:
		return ending{}
	case errors.Is(err, errInterrupted):
		return ending{interrupted, err.Error()}
	case errors.Is(err, tensor.Aborted), errors.Is(err, tensor.Canceled):
		return ending{followed, err.Error()}
	case errors.Is(err, tensor.Unavailable):
		return ending{cutOff, err.Error()}
	}
	return ending{failed, messageOf(err)}
}

// sayFarewell has rank 0 log the job's one error, and tells every rank whether there was one. It uses no collective, since
// it must work when a rank is lost. No rank returns before the error is out, or the launcher might end rank 0 first.
func sayFarewell(ctx context.Context, t collective.Transport, own error, log io.Writer) error {
	if t.Rank() > 0 {
		return askRank0(ctx, t, own)
	}
	endings := gatherEndings(ctx, t, own)
	worst := slices.MaxFunc(endings, func(a, b ending) int { return cmp.Compare(a.blame, b.blame) }) // the first of them
	if worst.blame != succeeded {
		printError(log, worst.text)
	}
	for rank := 1; rank < t.Size(); rank++ {
		if endings[rank].blame != lost {
			_ = t.Send(ctx, rank, []byte{byte(worst.blame)}, nil) // a rank that misses it says so itself
		}
	}
	if worst.blame != succeeded {
		return errReported
	}
	return nil
}

// gatherEndings returns that of each rank.
func gatherEndings(ctx context.Context, t collective.Transport, own error) []ending {
	endings, heard := make([]ending, t.Size()), make([]bool, t.Size())
	endings[0], heard[0] = endingOf(own), true
	buffer := make([]byte, collective.MaxMessage)
	for slices.Contains(heard, false) {
		from, size, err := t.Receive(ctx, buffer)
		switch {
		case from < 0:
			late := slices.Index(heard, false)
			endings[late] = ending{failed, fmt.Sprintf("rank %d has not finished with the others: %v", late, err)}
			return endings
		case heard[from]:
		case err != nil:
			endings[from] = ending{lost, err.Error()}
		case size > 0:
			endings[from] = ending{blame(buffer[0]), fmt.Sprintf("rank %d: %s", from, buffer[1:size])}
		}
		heard[from] = true
	}
	return endings
}

// askRank0 returns an error of its own to print only if rank 0 cannot speak for this rank.
func askRank0(ctx context.Context, t collective.Transport, own error) error {
	end := endingOf(own)
	text := end.text[:min(len(end.text), collective.MaxMessage-1)]
	_ = t.Send(ctx, 0, []byte{byte(end.blame)}, []byte(text)) // Receive says why not
	buffer := make([]byte, collective.MaxMessage)
	for {
		from, _, err := t.Receive(ctx, buffer)
		switch {
		case from > 0: // another has heard from rank 0, and left
		case from < 0:
			return fmt.Errorf("rank %d: %w", t.Rank(), cmp.Or(own, err))
		case err != nil:
			return fmt.Errorf("rank %d: %w", t.Rank(), err)
		case blame(buffer[0]) == succeeded:
			return nil
		default:
			return errReported
		}
	}
}
