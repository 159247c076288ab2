package train

import (
	"iter"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/internal/guard"
)

// apart runs a source's epoch on another goroutine, which takes turns with the loop over it. That keeps the source off the steps'
// stack. Processes compare the user's innermost line at each collective, and one that has run out has no line of a source to show.
//
// It does not use iter.Pull2, which ends the program if the source has locked its thread.
func apart(epoch iter.Seq2[dataset.Batch, error]) iter.Seq2[dataset.Batch, error] {
	type item struct {
		batch dataset.Batch
		err   error
	}
	return func(yield func(dataset.Batch, error) bool) {
		items, wanted := make(chan item), make(chan bool) // each item gets one answer, or wanted is closed
		failure := guard.ErrGoexit                        // the source's goroutine owns it until items is closed
		go func() {
			defer close(items)
			defer guard.Recover(&failure)
			epoch(func(batch dataset.Batch, err error) bool {
				items <- item{batch, err}
				return <-wanted
			})
			failure = nil
		}()
		defer func() {
			close(wanted)
			for range items { // until the source has ended
			}
		}()
		for next := range items {
			if !yield(next.batch, next.err) {
				return
			}
			wanted <- true
		}
		if failure != nil {
			yield(dataset.Batch{}, failure)
		}
	}
}
