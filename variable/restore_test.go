package variable_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/iotest"
	"testing/synctest"

	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/variable"
)

// A cutStore ends its first few downloads of step 2 with an error, after some bytes. With fewer than none, they do not begin.
type cutStore struct {
	variable.Store
	cuts, after int
	err         error
}

func (s *cutStore) Open(ctx context.Context, name string) (io.ReadCloser, error) {
	if s.cuts == 0 || name != nameOf(2) {
		return s.Store.Open(ctx, name)
	}
	s.cuts--
	if s.after < 0 {
		return nil, s.err
	}
	r := kit.Must(s.Store.Open(ctx, name))
	return struct {
		io.Reader
		io.Closer
	}{io.MultiReader(io.LimitReader(r, int64(s.after)), iotest.ErrReader(s.err)), r}, nil
}

func twoCheckpoints(t *testing.T) (p pair, store variable.Store, size int) {
	folder := t.TempDir()
	p, store = newPair(t, kit.CPU(t, 0)), variable.Folder(folder)
	kit.OK(t, p.save(t, variable.NewCheckpoints(store), 1))
	kit.OK(t, p.save(t, variable.NewCheckpoints(store), 2))
	return p, store, len(kit.Must(os.ReadFile(filepath.Join(folder, nameOf(2)))))
}

func TestACutDownloadIsTriedAgainAndNeverTakenForDamage(t *testing.T) {
	p, store, size := twoCheckpoints(t)
	for after := -1; after <= size; after += kit.Size(1, 17) {
		for _, cause := range []error{io.ErrUnexpectedEOF, syscall.ECONNRESET, fmt.Errorf("the connection ended: %w", io.EOF)} {
			p.restores(t, variable.NewCheckpoints(&cutStore{store, 2, after, cause}), 2)
			c := variable.NewCheckpoints(&cutStore{store, 100, after, cause})
			_, err := c.Restore(t.Context(), p)
			kit.Error(t, err, tensor.Unavailable, nameOf(2), cause.Error())
			kit.Error(t, c.Save(t.Context(), 1, p, nil), tensor.FailedPrecondition, nameOf(2))
		}
	}
	p.restores(t, variable.NewCheckpoints(&cutStore{store, 1, size / 2, io.EOF}), 2) // a cut that looks like the file's end
	for cause, code := range map[error]tensor.Code{context.DeadlineExceeded: tensor.DeadlineExceeded, fs.ErrPermission: tensor.PermissionDenied} {
		_, err := variable.NewCheckpoints(&cutStore{store, 1, size / 2, cause}).Restore(t.Context(), p)
		kit.Equal(t, tensor.CodeOf(err), code)
	}
}

func TestProcessesWhoseDownloadsFailDifferentlyGoOneWay(t *testing.T) {
	_, store, size := twoCheckpoints(t)
	quiet := variable.WithLogger(slog.New(slog.DiscardHandler))
	for _, c := range []struct {
		causes [2]error
		want   tensor.Code
	}{{[2]error{io.EOF, io.ErrUnexpectedEOF}, tensor.Unavailable}, {[2]error{nil, fs.ErrNotExist}, tensor.NotFound}} {
		synctest.Test(t, func(t *testing.T) {
			var processes sync.WaitGroup
			for rank, transport := range testutil.MemoryTransports(2) {
				processes.Go(func() {
					d := kit.Must(parallel.Join(t.Context(), transport, cpu.Devices(1)))
					defer d.Close() //nolint:errcheck // over CPU devices, it cannot fail
					p := variables{kit.Must(variable.New(t.Context(), d, "a", 0)), kit.Must(variable.New(t.Context(), d, "b", [3]float32{}))}
					own := store
					if c.causes[rank] != nil {
						own = &cutStore{store, 100, size / 2, c.causes[rank]}
					}
					_, err := variable.NewCheckpoints(own, quiet).Restore(t.Context(), p)
					restored, nextErr := variable.NewCheckpoints(store).Restore(t.Context(), p)
					if tensor.CodeOf(err) != c.want || errors.Is(err, variable.ErrNoCheckpoint) || restored.Step != 2 {
						t.Errorf("rank %d got %v, and then step %d and %v", rank, err, restored.Step, nextErr)
					}
				})
			}
			processes.Wait()
		})
	}
}

func TestACheckpointWithAllTheMetadataThatItCanHoldRestores(t *testing.T) {
	kit.SkipIfShort(t)
	p, c := newPair(t, kit.CPU(t, 0)), variable.NewCheckpoints(variable.Folder(t.TempDir()))
	note := strings.Repeat("a", 99_990_000)
	kit.OK(t, c.Save(t.Context(), 1, p, map[string]string{"note": note}))
	kit.Equal(t, kit.Must(c.Restore(t.Context(), p)).Metadata["note"] == note, true)
}

func TestVariablesOfAnyNameAndNumberRestoreIfTheySave(t *testing.T) {
	d := kit.Parallel(t, 2)
	all := variables{kit.Variable(t, d, "own", 0, variable.WithValuePerDevice())}
	names := []string{"own@2", "own@3", "format", "lockstep.format", "user.a", "\x00\n\"\\<\u2028\ufffd😀", ".", "a", "A", "a.step", strings.Repeat("long", 1<<16)}
	for i := range kit.Size(2000, 20) {
		names = append(names, fmt.Sprint(i))
	}
	for i, name := range names {
		all = append(all, kit.Variable(t, d, name, i))
	}
	folder := t.TempDir()
	c, path := variable.NewCheckpoints(variable.Folder(folder)), filepath.Join(folder, "weights")
	metadata := map[string]string{"": "", "format": "mine", "\x00": "\u2028", "a": "A"}
	kit.OK(t, c.Save(t.Context(), 1, all, metadata))
	kit.Equal(t, kit.Must(c.Restore(t.Context(), all)).Metadata, metadata)
	kit.OK(t, variable.SaveWeights(t.Context(), path, all))
	kit.OK(t, variable.LoadWeights(t.Context(), path, all))
	for i := range names {
		holds(t, all[1+i], i)
	}
	for _, name := range []string{"lockstep.sha256", "__metadata__", "\xff", "own@1"} {
		unfit := variables{all[0], kit.Variable(t, d, name, 0)}
		kit.Error(t, c.Save(t.Context(), 2, unfit, nil), tensor.InvalidArgument, "cannot hold the name")
		kit.Error(t, variable.SaveWeights(t.Context(), path, unfit), tensor.InvalidArgument, "cannot hold the name")
	}
}
