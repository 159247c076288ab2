package testutil

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"slices"
	"testing/iotest"
	"time"

	"github.com/lockstep/lockstep/variable"
)

// A store holds the files that all ranks see, and outlasts their restarts. The scheduler's mutex guards it.
type store struct {
	files map[string]storedFile

	// These are set by faults.
	next         mishap // of the call that is being admitted
	failingUntil time.Duration
	staleUntil   time.Duration // listings leave out what is written before then, until then
	troubleUntil time.Duration // when the last effect of any fault ends
	torn         bool          // a file has been left incomplete
}

type storedFile struct {
	data     []byte // never changed
	listedAt time.Duration
}

// A mishap is what goes wrong with one call. The zero value is nothing.
type mishap struct {
	lag         time.Duration
	refused     bool // it does nothing, and fails
	cut         bool // only half of the file gets through
	torn        bool // of a write: half of the file stays under its name
	replyLost   bool // it takes effect, and fails
	killsCaller bool // its rank is killed meanwhile
}

func newStore() *store { return &store{files: map[string]storedFile{}} }

var (
	errStoreDown = fmt.Errorf("the store does not answer: %w", ErrInjected)
	errKilled    = errors.New("the rank has been killed")
)

// Store returns an in-memory store for [variable.NewCheckpoints]. All ranks see the same files, and under
// [CheckRecovery] the files survive a restart.
func (r *Rank) Store() variable.Store { return rankStore{r} }

type rankStore struct{ rank *Rank }

// storeAddress stands for the store as the receiver of a request.
const storeAddress = -1

// call has the scheduler run an effect on the store once the call's time has passed. Like a request that has been sent, it takes
// effect even if the caller has stopped waiting.
func (s rankStore) call(ctx context.Context, method string, counts trigger, effect func(*store, mishap) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	r, n, outcome := s.rank, s.rank.transport.network, make(chan error, 1)
	admit := func() {
		r.store.next = mishap{}
		r.faults.count(counter{trigger: atEvent})
		r.faults.count(counter{trigger: counts})
		m := r.store.next
		if r.isKilled() {
			return
		}
		m.refused = m.refused || n.now() < r.store.failingUntil
		if m.killsCaller {
			r.kill()
		}
		n.at(max(n.now(), r.transport.pausedUntil)+r.faults.storeDelay()+m.lag, func() { outcome <- m.apply(r.store, effect) })
	}
	n.mu.Lock()
	if !r.isKilled() {
		n.post(request{from: r.Index(), to: storeAddress, data: []byte(method), admit: admit})
	}
	n.mu.Unlock()
	select {
	case err := <-outcome:
		return err
	case <-r.killed:
		return errKilled
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (m mishap) apply(s *store, effect func(*store, mishap) error) error {
	if m.refused {
		return errStoreDown
	}
	if err := effect(s, m); err != nil || !m.replyLost {
		return err
	}
	return errStoreDown
}

func (s rankStore) Write(ctx context.Context, name string, write func(io.Writer) error) error {
	var file bytes.Buffer
	if err := write(&file); err != nil {
		return err
	}
	return s.call(ctx, "write", atStoreWrite, func(store *store, m mishap) error {
		data := file.Bytes()
		if m.cut {
			return fmt.Errorf("the upload of %q was cut: %w", name, ErrInjected)
		}
		if m.torn {
			data, store.torn = data[:len(data)/2], true
		}
		listedAt := store.staleUntil
		if old, found := store.files[name]; found {
			listedAt = old.listedAt
		}
		store.files[name] = storedFile{data, listedAt}
		return nil
	})
}

func (s rankStore) Open(ctx context.Context, name string) (io.ReadCloser, error) {
	var download io.Reader
	err := s.call(ctx, "open", atStoreRead, func(store *store, m mishap) error {
		file, found := store.files[name]
		switch {
		case !found:
			return &fs.PathError{Op: "open", Path: name, Err: fs.ErrNotExist}
		case m.cut:
			download = io.MultiReader(bytes.NewReader(file.data[:len(file.data)/2]), iotest.ErrReader(io.ErrUnexpectedEOF))
		default:
			download = bytes.NewReader(file.data)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return io.NopCloser(download), nil
}

func (s rankStore) List(ctx context.Context) ([]string, error) {
	var names []string
	err := s.call(ctx, "list", atStoreListing, func(store *store, _ mishap) error {
		now := s.rank.transport.network.now()
		names = slices.DeleteFunc(slices.Sorted(maps.Keys(store.files)), func(name string) bool { return now < store.files[name].listedAt })
		return nil
	})
	if err != nil {
		return nil, err
	}
	return names, nil
}

func (s rankStore) Delete(ctx context.Context, name string) error {
	return s.call(ctx, "delete", atStoreWrite, func(store *store, _ mishap) error {
		if _, found := store.files[name]; !found {
			return &fs.PathError{Op: "remove", Path: name, Err: fs.ErrNotExist}
		}
		delete(store.files, name)
		return nil
	})
}
