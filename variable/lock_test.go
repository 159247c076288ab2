package variable_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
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

// A stalledStore stops halfway through a write, until its process is killed.
type stalledStore struct{ variable.Store }

func (s stalledStore) Write(ctx context.Context, name string, _ func(io.Writer) error) error {
	return s.Store.Write(ctx, name, func(w io.Writer) error {
		kit.Must(w.Write(make([]byte, 1<<16)))
		fmt.Println("stalled")
		_, err := os.Stdin.Read(make([]byte, 1))
		return err
	})
}

func TestAJobThatIsKilledWhileItSavesLeavesNothingInTheNextOnesWay(t *testing.T) {
	const inChild = "LOCKSTEP_TEST_FOLDER"
	if folder := os.Getenv(inChild); folder != "" {
		defer kit.Must(variable.NewCheckpoints(variable.Folder(folder)).Lock(t.Context(), nil))()
		kit.OK(t, stalledStore{variable.Folder(folder)}.Write(t.Context(), nameOf(2), nil))
	}
	folder := t.TempDir()
	p, c := newPair(t, kit.CPU(t, 0)), variable.NewCheckpoints(variable.Folder(folder))
	kit.OK(t, p.save(t, c, 1))
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run", t.Name())
	child.Env = append(os.Environ(), inChild+"="+folder)
	kit.Must(child.StdinPipe())
	out := bufio.NewReader(kit.Must(child.StdoutPipe()))
	kit.OK(t, child.Start())
	kit.Equal(t, kit.Must(out.ReadString('\n')), "stalled\n")
	kit.Error(t, p.save(t, c, 3), tensor.FailedPrecondition, "another job")
	kit.Equal(t, len(kit.Must(os.ReadDir(folder))), 3)
	kit.OK(t, child.Process.Kill())
	_ = child.Wait() // it was killed

	p.restores(t, c, 1)
	kit.OK(t, p.save(t, c, 3))
	kit.Equal(t, len(kit.Must(os.ReadDir(folder))), 2)
}
