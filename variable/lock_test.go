package variable_test

import (
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

func TestALockedStoreTakesOnlyItsHoldersSavesAndShowsNothingElse(t *testing.T) {
	eachStore(t, func(t *testing.T, store variable.Store) {
		p, holder, other := newPair(t, kit.CPU(t, 0)), variable.NewCheckpoints(store), variable.NewCheckpoints(store)
		unlock := kit.Must(holder.Lock(t.Context(), p))
		kit.OK(t, holder.CheckWritable(t.Context(), p))
		kit.OK(t, p.save(t, holder, 1))
		for _, c := range []*variable.Checkpoints{holder, other} {
			_, err := c.Lock(t.Context(), p)
			kit.Error(t, err, tensor.FailedPrecondition, "another job")
		}
		kit.Error(t, p.save(t, other, 2), tensor.FailedPrecondition, "another job")
		p.restores(t, other, 1)
		kit.Equal(t, kit.Must(store.List(t.Context())), []string{nameOf(1)})
		unlock()
		defer kit.Must(other.Lock(t.Context(), p))()
		unlock() // which must not end the other's lock
		kit.Error(t, p.save(t, holder, 2), tensor.FailedPrecondition, "another job")
		kit.OK(t, p.save(t, other, 2))
	})
}

func TestAFolderNeverHasTwoHoldersWhileTheyComeAndGo(t *testing.T) {
	folder := t.TempDir()
	var holders atomic.Int32
	var jobs sync.WaitGroup
	for job := range 4 {
		jobs.Go(func() {
			// Each spells the path in its own way, so that only the operating system can tell that it is one folder.
			c := variable.NewCheckpoints(variable.Folder(folder + strings.Repeat(string(filepath.Separator), job)))
			for range 1000 {
				unlock, err := c.Lock(t.Context(), nil)
				if err != nil {
					continue
				}
				if holders.Add(1) > 1 {
					t.Error("two jobs hold the lock")
				}
				kit.Must(os.ReadDir(folder))
				holders.Add(-1)
				unlock()
			}
		})
	}
	jobs.Wait()
	kit.Equal(t, len(kit.Must(os.ReadDir(folder))), 0)
}
