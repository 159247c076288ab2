package dataset

import (
	"context"
	"encoding/binary"
	"math/rand/v2"
	"sync"

	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/invalid"
)

// A task is the mapping of one example. From submit until done, its values and err belong to one worker, who replaces the
// values by the fields.
type task struct {
	example
	err  error
	done sync.WaitGroup
}

// wait returns the fields, and keeps no hold on them.
func (t *task) wait() ([]any, error) {
	t.done.Wait()
	fields := t.values
	t.values = nil
	return fields, t.err
}

// A workerPool runs the maps of one epoch. Only the producer calls submit and stop.
//
// Its goroutines are its own, where a table has waiting replicas gather rows: a map may block or end its goroutine. They get
// a batch's examples all at once, so on busy cores they hold up all replicas together and briefly, and not each in turn.
type workerPool struct {
	maps    []seededMap
	epoch   int
	cancel  context.CancelFunc
	tasks   chan *task // has a receiver until it is closed, and each task in it gets done, so no wait needs a context
	running sync.WaitGroup
}

func (s *settings) startWorkers(ctx context.Context, epoch int) *workerPool {
	ctx, cancel := context.WithCancel(ctx)
	p := &workerPool{maps: s.maps, epoch: epoch, cancel: cancel, tasks: make(chan *task, maxWorkers)}
	for range s.workers {
		p.running.Go(func() { p.work(ctx) })
	}
	return p
}

func (p *workerPool) submit(t *task) {
	t.done.Add(1)
	p.tasks <- t
}

// stop gives up the tasks that are left, and returns once no map is running.
func (p *workerPool) stop() {
	p.cancel()
	close(p.tasks)
	p.running.Wait()
}

func (p *workerPool) work(ctx context.Context) {
	var current *task
	defer func() {
		if current != nil { // its map called runtime.Goexit, so another worker takes this one's place
			current.err = guard.ErrGoexit
			current.done.Done()
			p.running.Go(func() { p.work(ctx) })
		}
	}()
	source := new(rand.ChaCha8)
	for current = range p.tasks {
		current.values, current.err = p.apply(ctx, source, current.example)
		current.done.Done()
	}
	current = nil
}

func (p *workerPool) apply(ctx context.Context, source *rand.ChaCha8, e example) (values []any, err error) {
	defer guard.Recover(&err)
	values = e.values
	for stage, m := range p.maps {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		source.Seed(randomKey(m.seed, p.epoch, e.index, stage))
		values, err = m.apply(ctx, rand.New(source), values)
		if err != nil {
			return nil, err
		}
	}
	if len(values) == 0 {
		return nil, invalid.Argument("the map gave no fields; it cannot drop an example, so leave that out of the data")
	}
	return values, nil
}

// randomKey seeds one call of a map. The bits of resumed jobs depend on it, so it never changes.
func randomKey(seed uint64, epoch, index, stage int) (key [32]byte) {
	for i, word := range [...]uint64{seed, uint64(epoch), uint64(index), uint64(stage)} {
		binary.LittleEndian.PutUint64(key[8*i:], word)
	}
	return key
}
