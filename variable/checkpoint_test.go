package variable_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"

	"github.com/google/go-cmp/cmp/cmpopts"
	"gocloud.dev/blob"
	"gocloud.dev/blob/fileblob"
	"gocloud.dev/blob/memblob"

	"github.com/lockstep/lockstep/customdevice"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/variable"
	"github.com/lockstep/lockstep/variable/blobstore"
)

// A pair is two variables that must never be seen out of step.
type pair variables

func newPair(t *testing.T, d customdevice.Device) pair {
	return pair{kit.Variable(t, d, "a", 0), kit.Variable(t, d, "b", make([]float32, 3))}
}

func (p pair) save(t *testing.T, c *variable.Checkpoints, step int) error {
	kit.Run(t, p[0].Device(), func(s *ops.Scope) {
		for _, v := range p {
			v.Assign(s, ops.FillLike(s, v.Read(s), float64(step)))
		}
	})
	return c.Save(t.Context(), step, p, map[string]string{"note": fmt.Sprint(`<"é">`, step)})
}

func (p pair) holds(t *testing.T, step int) {
	t.Helper()
	holds(t, p[0], step)
	holds(t, p[1], slices.Repeat([]float32{float32(step)}, 3))
}

func (p pair) restores(t *testing.T, c *variable.Checkpoints, step int) {
	t.Helper()
	got := kit.Must(c.Restore(t.Context(), p))
	kit.Equal(t, got, variable.Checkpoint{Name: nameOf(step), Step: step, Metadata: map[string]string{"note": fmt.Sprint(`<"é">`, step)}})
	p.holds(t, step)
}

func nameOf(step int) string { return fmt.Sprintf("checkpoint-%09d.safetensors", step) }

// A fullStore runs out of space after some bytes.
type fullStore struct {
	variable.Store
	space int
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func (s *fullStore) Write(ctx context.Context, name string, write func(io.Writer) error) error {
	return s.Store.Write(ctx, name, func(w io.Writer) error {
		return write(writerFunc(func(p []byte) (int, error) {
			n := kit.Must(w.Write(p[:min(len(p), s.space)]))
			if s.space -= n; n < len(p) {
				return n, syscall.ENOSPC
			}
			return n, nil
		}))
	})
}

func eachStore(t *testing.T, test func(*testing.T, variable.Store)) {
	for name, bucket := range map[string]*blob.Bucket{
		"folder": nil, "memory": blob.PrefixedBucket(memblob.OpenBucket(nil), "job/"), "file": kit.Must(fileblob.OpenBucket(t.TempDir(), nil)),
	} {
		t.Run(name, func(t *testing.T) {
			if bucket == nil {
				test(t, variable.Folder(filepath.Join(t.TempDir(), "new")))
				return
			}
			test(t, blobstore.New(bucket))
			kit.OK(t, bucket.Close())
		})
	}
}

func TestASaveThatFailsAtAnyWriteLeavesTheOldState(t *testing.T) {
	eachStore(t, func(t *testing.T, store variable.Store) {
		p, c := newPair(t, kit.Parallel(t, 2)), variable.NewCheckpoints(store)
		_, err := c.Restore(t.Context(), p)
		kit.Error(t, err, variable.ErrNoCheckpoint)
		_, err = store.Open(t.Context(), "none")
		kit.Error(t, err, fs.ErrNotExist)
		kit.OK(t, p.save(t, c, 1))
		for space := 0; ; space += 3 {
			err := p.save(t, variable.NewCheckpoints(&fullStore{store, space}, variable.WithNewestKept(1)), 2)
			if err == nil {
				break
			}
			kit.Error(t, err, syscall.ENOSPC, "step 2")
			p.restores(t, c, 1)
		}
		p.restores(t, c, 2)
		kit.Equal(t, kit.Must(store.List(t.Context())), []string{nameOf(2)})
	})
}

func TestOnlyTheNewestAreKeptAndNothingElseIsDeleted(t *testing.T) {
	eachStore(t, func(t *testing.T, store variable.Store) {
		others := []string{".checkpoint-notes", "checkpoint-1.safetensors", nameOf(1) + ".bak", "notes"}
		for _, name := range others {
			kit.OK(t, store.Write(t.Context(), name, func(io.Writer) error { return nil }))
		}
		p, c := newPair(t, kit.CPU(t, 0)), variable.NewCheckpoints(store, variable.WithNewestKept(2))
		for _, step := range []int{0, 9, 10, 1_000_000_000} {
			kit.OK(t, p.save(t, c, step))
		}
		kit.Equal(t, kit.Must(store.List(t.Context())), append(others, nameOf(10), nameOf(1e9)), cmpopts.SortSlices(strings.Compare))
		p.restores(t, c, 1e9)
	})
}

func TestAnyFlippedBitOrCutIsDataLossAndRestoringFallsBack(t *testing.T) {
	folder, log := t.TempDir(), &strings.Builder{}
	p := newPair(t, kit.CPU(t, 0))
	c := variable.NewCheckpoints(variable.Folder(folder), variable.WithLogger(slog.New(slog.NewTextHandler(log, nil))))
	kit.OK(t, p.save(t, c, 1))
	kit.OK(t, p.save(t, c, 2))
	kit.Error(t, p.save(t, c, 1), tensor.FailedPrecondition, nameOf(2))
	path := filepath.Join(folder, nameOf(2))
	sound := kit.Must(os.ReadFile(path))
	kit.OK(t, p.save(t, variable.NewCheckpoints(variable.Folder(t.TempDir())), 7))
	for bit := range 8 * len(sound) {
		damaged := slices.Clone(sound)
		damaged[bit/8] ^= 1 << (bit % 8)
		for _, content := range [][]byte{damaged, sound[:bit/8]} {
			_, err := variable.NewCheckpoints(oneFile{content: content}).Restore(t.Context(), p)
			kit.Error(t, err, tensor.DataLoss, nameOf(2))
		}
		if bit%11 == 0 {
			kit.OK(t, os.WriteFile(path, damaged, 0o600))
			kit.Error(t, variable.LoadWeights(t.Context(), path, p), tensor.DataLoss)
		}
	}
	p.holds(t, 7)

	sound[len(sound)-40] ^= 1
	kit.OK(t, os.WriteFile(path, sound, 0o600))
	kit.Error(t, variable.LoadWeights(t.Context(), path, p[:1], variable.WithOthersIgnored()), tensor.DataLoss, "checksum")
	newPair(t, kit.Parallel(t, 2)).restores(t, c, 1)
	kit.OK(t, p.save(t, c, 1))
	if !strings.Contains(log.String(), "falling back to the checkpoint of step 1") || !strings.Contains(log.String(), nameOf(2)) {
		t.Errorf("the log is %q", log)
	}
}

type oneFile struct {
	variable.Store
	content []byte
}

func (oneFile) List(context.Context) ([]string, error) { return []string{nameOf(2)}, nil }

func (f oneFile) Open(context.Context, string) (io.ReadCloser, error) {
	return io.NopCloser(iotest.HalfReader(bytes.NewReader(f.content))), nil
}

func resealed(content []byte) []byte {
	body := content[:max(len(content)-sha256.Size, 0)]
	sum := sha256.Sum256(body)
	return slices.Concat(body, sum[:])
}

const fixture = "testdata/checkpoint-000000002.safetensors"

// fixtureVariables returns those of the fixture: every type, a scalar, an empty one and a per-device one.
func fixtureVariables(t testing.TB, d customdevice.Device, value float64) (all variables) {
	for dtype := tensor.Bool; dtype <= tensor.Float64; dtype++ {
		filled := kit.Must(ops.Eval(t.Context(), d, func(s *ops.Scope) ops.Handle { return ops.Fill(s, dtype, value, 2) }))
		all = append(all, kit.Variable(t, d, dtype.String(), filled))
	}
	own := kit.Variable(t, d, "own", float32(0), variable.WithValuePerDevice())
	kit.Run(t, d, func(s *ops.Scope) { own.Assign(s, ops.Scale(s, parallel.PackReplicas[float32](s, -1, 3), value)) })
	return append(all, kit.Variable(t, d, "empty", [0][3]float64{}), own)
}

// The fixture was saved by format 1, and must open in every later version.
func TestTheFirstFormatStillOpens(t *testing.T) {
	d := kit.Over(t, kit.Parallel(t, 1), logging.New(kit.CPU(t, 1)))
	got := fixtureVariables(t, d, 0)
	c := kit.Must(variable.NewCheckpoints(variable.Folder("testdata")).Restore(t.Context(), got))
	kit.Equal(t, c, variable.Checkpoint{Name: nameOf(2), Step: 2, Metadata: map[string]string{"note": "é"}})
	kit.Run(t, d, func(s *ops.Scope) {
		for _, v := range got[:tensor.Float64] {
			kit.Is(t, ops.Cast(s, v.Read(s), tensor.Float64), []float64{1, 1})
		}
		kit.Parts[float32](t, s, got[len(got)-1].Read(s), -1, 3)
	})
}

func TestACheckpointThatDoesNotFitSaysWhyAndIsNotPassedOver(t *testing.T) {
	d := kit.Parallel(t, 3)
	own := variables{kit.Variable(t, d, "own", float32(0), variable.WithValuePerDevice())}
	kit.Error(t, variable.LoadWeights(t.Context(), fixture, own, variable.WithOthersIgnored()), tensor.InvalidArgument, `"own" is per-device`, "each of 2 replicas", "over 3")
	_, err := variable.NewCheckpoints(variable.Folder("testdata")).Restore(t.Context(), newPair(t, d))
	kit.Error(t, err, tensor.InvalidArgument, `lacks ["a" "b"]`, `"uint8"`)
	newer := resealed(bytes.Replace(kit.Must(os.ReadFile(fixture)), []byte(`format":"1"`), []byte(`format":"3"`), 1))
	_, err = variable.NewCheckpoints(oneFile{content: newer}).Restore(t.Context(), nil)
	kit.Error(t, err, tensor.FailedPrecondition, `format "3"`, "upgrade")
}

func TestLargeVariablesAreSavedAndLoadedWithoutCopies(t *testing.T) {
	kit.SkipIfShort(t)
	const size = 16 << 20
	d := kit.Parallel(t, 2)
	v, c := kit.Variable(t, d, "v", slices.Repeat([]uint8{7}, size)), variable.NewCheckpoints(variable.Folder(t.TempDir()))
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	kit.OK(t, c.Save(t.Context(), 0, variables{v}, nil))
	kit.Must(c.Restore(t.Context(), variables{v}))
	if runtime.ReadMemStats(&after); after.TotalAlloc-before.TotalAlloc > size+size/10 {
		t.Errorf("allocated %d bytes", after.TotalAlloc-before.TotalAlloc)
	}
	for range 3 { // the replicas share what was loaded, so its memory must never be written to again
		kit.Run(t, d, func(s *ops.Scope) {
			ops.Add(s, v.Read(s), ops.Cast(s, parallel.DeviceIndex(s), tensor.Uint8))
			v.AssignAdd(s, v.Read(s))
		})
	}
	kit.OK(t, variable.CheckMirrored(t.Context(), variables{v}))
	kit.Run(t, d, func(s *ops.Scope) { kit.Is(t, ops.Max(s, v.Read(s)), uint8(56)) })
}

func TestAFlippedBitInAMirrorIsNamedAndRepaired(t *testing.T) {
	faulty := testutil.Inject(kit.CPU(t, 0), testutil.AtOp("AssignVariable", 2), testutil.FlipBit(40))
	p := newPair(t, kit.Over(t, faulty, kit.Over(t, kit.CPU(t, 1), kit.CPU(t, 2))))
	kit.OK(t, variable.CheckMirrored(t.Context(), p))
	kit.OK(t, p.save(t, variable.NewCheckpoints(variable.Folder(t.TempDir())), 3))
	kit.Error(t, variable.CheckMirrored(t.Context(), p), tensor.DataLoss, `variable "b" on CPU:0 (replica 0) differs`)
	kit.OK(t, variable.Resync(t.Context(), p))
	kit.OK(t, variable.CheckMirrored(t.Context(), p))
	p.holds(t, 3)
}

func FuzzRestore(f *testing.F) {
	f.Add(kit.Must(os.ReadFile(fixture)), true)
	f.Add([]byte("\x02\x00\x00\x00\x00\x00\x00\x00{}"), false)
	all := fixtureVariables(f, kit.Parallel(f, 2), 0)
	f.Fuzz(func(t *testing.T, content []byte, reseal bool) {
		if reseal { // which lets a change reach past the checksum
			content = resealed(content)
		}
		_, err := variable.NewCheckpoints(oneFile{content: content}).Restore(t.Context(), all, variable.WithOthersIgnored())
		if code := tensor.CodeOf(err); code == tensor.Unknown || code == tensor.Internal {
			t.Error(err)
		}
	})
}

// BenchmarkLargeCheckpoint reports how far the heap's peak grows while 1 GiB of variables is saved and restored.
func BenchmarkLargeCheckpoint(b *testing.B) {
	for _, count := range []int{1, 256} {
		b.Run(fmt.Sprint(count, " variables"), func(b *testing.B) {
			d, c := kit.Parallel(b, 2), variable.NewCheckpoints(variable.Folder(b.TempDir()))
			var all variables
			for i := range count {
				var ones ops.Handle
				kit.Run(b, d, func(s *ops.Scope) { ones = s.Keep(ops.Fill(s, tensor.Float32, 1, 1<<28/count)) })
				all = append(all, kit.Variable(b, d, fmt.Sprint(i), ones))
				ones.Release()
			}
			held := func() float64 {
				var stats runtime.MemStats
				runtime.ReadMemStats(&stats)
				return float64(stats.Sys-stats.HeapReleased) / (1 << 30)
			}
			debug.FreeOSMemory()
			defer debug.SetGCPercent(debug.SetGCPercent(-1)) // so that the end is the peak
			before := held()
			for b.Loop() {
				kit.OK(b, c.Save(b.Context(), 0, all, nil))
				kit.Must(c.Restore(b.Context(), all))
			}
			b.ReportMetric((held()-before)/float64(b.N), "extra-GiB")
		})
	}
}
