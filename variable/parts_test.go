package variable_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
	"github.com/lockstep/lockstep/variable"
)

// newLarge returns the variables of the fixture in parts: two that can be sharded, and a scalar.
func newLarge(t testing.TB, d customdevice.Device, factor float32) variables {
	table := kit.Must(ops.Eval(t.Context(), kit.CPU(t, 0), func(s *ops.Scope) ops.Handle {
		return ops.Cast(s, ops.Const(s, counting(factor, 2100, 4)), tensor.Float16)
	}))
	made := func(name string, first any) *variable.Variable {
		return kit.Must(variable.New(t.Context(), d, name, first))
	}
	return variables{made("table", table), made("table.sum", counting(2*factor, 4100)), made("steps", int64(factor))}
}

func weightsOf(t testing.TB, all variables) []byte {
	var file bytes.Buffer
	kit.Equal(t, variable.WriteWeights(t.Context(), &file, all), nil)
	return file.Bytes()
}

// onProcesses runs a program in a process for each width, with that many replicas.
func onProcesses(t *testing.T, widths []int, option parallel.Option, program func(process int, d customdevice.Device)) {
	var processes sync.WaitGroup
	for process, transport := range testutil.MemoryTransports(len(widths)) {
		processes.Go(func() {
			d := kit.Must(parallel.Join(t.Context(), transport, cpu.Devices(widths[process]), option))
			defer d.Close() //nolint:errcheck // over CPU devices, it cannot fail
			program(process, d)
		})
	}
	processes.Wait()
}

func largeWeights(t *testing.T, factor float32) []byte {
	d := cpu.New(0)
	defer d.Close() //nolint:errcheck // it cannot fail
	return weightsOf(t, newLarge(t, d, factor))
}

const fixtureInParts = "testdata/parts/checkpoint-000000007.safetensors"

// The fixture was saved by format 2, from three processes with 1, 2 and 1 replicas, and must open in every later version.
func TestTheSecondFormatOpensOnAnyReplicas(t *testing.T) {
	want, checkpoints := largeWeights(t, 1), variable.NewCheckpoints(variable.Folder(filepath.Dir(fixtureInParts)))
	for _, widths := range [][]int{{1}, {2}, {1, 2, 1}, {1, 1, 1, 1, 1}} {
		for _, option := range []parallel.Option{nil, parallel.WithSharding(0)} {
			onProcesses(t, widths, option, func(_ int, d customdevice.Device) {
				restored, loaded := newLarge(t, d, 0), newLarge(t, d, 0)[:1]
				c := kit.Must(checkpoints.Restore(t.Context(), restored))
				kit.Equal(t, c, variable.Checkpoint{Name: nameOf(7), Step: 7, Metadata: map[string]string{"note": "é"}})
				kit.Equal(t, weightsOf(t, restored), want)
				kit.Equal(t, variable.LoadWeights(t.Context(), fixtureInParts, loaded, variable.WithOthersIgnored()), nil)
				kit.Equal(t, weightsOf(t, loaded), weightsOf(t, restored[:1]))
			})
		}
	}
}

func TestACheckpointTurnsIntoTheFileThatSavingItsWeightsWould(t *testing.T) {
	extracted, saved := filepath.Join(t.TempDir(), "extracted"), filepath.Join(t.TempDir(), "saved")
	kit.OK(t, variable.ExtractWeights(fixtureInParts, extracted))
	onProcesses(t, []int{1, 2}, parallel.WithSharding(0), func(_ int, d customdevice.Device) {
		all := newLarge(t, d, 1)
		kit.Equal(t, variable.SaveWeightsWith(t.Context(), saved, all, map[string]string{"note": "é"}), nil) // table.sum has not the shape of Adagrad's
		kit.Error(t, variable.SaveWeights(t.Context(), filepath.Join(t.TempDir(), "none", "saved"), all), tensor.NotFound, "cannot write")
		kit.Equal(t, variable.LoadWeights(t.Context(), extracted, all), nil)
	})
	kit.Equal(t, kit.Must(os.ReadFile(extracted)), kit.Must(os.ReadFile(saved)))
	for _, path := range []string{saved, fixtureInParts, filepath.Dir(fixtureInParts)} {
		kit.Equal(t, kit.Must(variable.ReadMetadata(path)), map[string]string{"note": "é"})
	}
	_, err := variable.ReadMetadata(saved + ".missing")
	kit.Error(t, err, tensor.NotFound, "saved.missing")
	kit.Error(t, variable.ExtractWeights(saved, extracted), tensor.InvalidArgument, "no checkpoint")
	part := kit.Must(filepath.Glob("testdata/parts/part-*"))[0]
	kit.Error(t, variable.ExtractWeights(part, extracted), tensor.InvalidArgument, "only a part")
}

func TestACheckpointIsFoundByItsFolderOrALinkAndNeverOverwritten(t *testing.T) {
	folder, link, extracted := t.TempDir(), filepath.Join(t.TempDir(), "latest"), filepath.Join(t.TempDir(), "extracted")
	for step := range 2 {
		onProcesses(t, []int{2}, parallel.WithSharding(0), func(_ int, d customdevice.Device) {
			kit.Equal(t, variable.NewCheckpoints(variable.Folder(folder)).Save(t.Context(), step, newLarge(t, d, float32(step)), nil), nil)
		})
	}
	kit.OK(t, os.Symlink(filepath.Join(folder, nameOf(1)), link))
	for _, path := range []string{folder, link} {
		kit.OK(t, variable.ExtractWeights(path, extracted))
		kit.Equal(t, kit.Must(os.ReadFile(extracted)), largeWeights(t, 1))
	}
	for _, own := range kit.Must(filepath.Glob(filepath.Join(folder, "*-000000001*"))) {
		kit.Error(t, variable.ExtractWeights(link, own), tensor.InvalidArgument, "a file of the checkpoint")
	}
}

func TestAConnectionThatDropsAtAnyCallOfASaveIsBlamedOnTheDevice(t *testing.T) {
	var callsLeft atomic.Int64
	dropping := func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
		if call.Method != customdevice.MethodFree && callsLeft.Add(-1) == 0 {
			call.Site.Step.Fail(tensor.Errorf(tensor.Unavailable, "connection reset"))
		}
		return next(ctx, call)
	}
	all := newLarge(t, kit.Sharding(t, customdevice.Intercept(kit.CPU(t, 0), dropping), kit.CPU(t, 1)), 1)
	kit.Destroy(t, all...)
	for call := int64(1); ; call++ {
		callsLeft.Store(call)
		err := variable.NewCheckpoints(variable.Folder(t.TempDir())).Save(t.Context(), 1, all, nil)
		if callsLeft.Swap(0) > 0 {
			kit.Equal(t, []any{err, call > 1}, []any{nil, true})
			return
		}
		if _, onDevice := errors.AsType[*customdevice.CallError](err); !onDevice || !errors.Is(err, tensor.Unavailable) {
			t.Errorf("call %d: got %v", call, err)
		}
	}
}

func TestAWriterThatFailsInOneProcessStopsAll(t *testing.T) {
	for _, space := range []int{0, 300, 9000, 17000, 30000} {
		onProcesses(t, []int{1, 1, 1}, parallel.WithSharding(0), func(process int, d customdevice.Device) {
			all, left := newLarge(t, d, 1), space
			err := variable.WriteWeights(t.Context(), writerFunc(func(p []byte) (int, error) {
				if left -= len(p); left < 0 && process == 1 {
					return 0, syscall.ENOSPC
				}
				return len(p), nil
			}), all)
			kit.Equal(t, strings.Contains(fmt.Sprint(err), "no space left"), true)
			kit.Equal(t, weightsOf(t, all), largeWeights(t, 1))
		})
	}
}

func stepsOfFiles(t *testing.T, store variable.Store) (steps []string) {
	for _, name := range kit.Must(store.List(t.Context())) {
		kind, rest, _ := strings.Cut(name, "-")
		steps = append(steps, kind+" "+strings.TrimLeft(rest[:9], "0"))
	}
	slices.Sort(steps)
	return steps
}

// A dyingStore fails from its nth change on, as if the job had been killed there.
type dyingStore struct {
	variable.Store
	left *atomic.Int64
}

func (s dyingStore) Write(ctx context.Context, name string, write func(io.Writer) error) error {
	if s.left.Add(-1) < 0 {
		return syscall.EIO
	}
	return s.Store.Write(ctx, name, write)
}

func (s dyingStore) Delete(ctx context.Context, name string) error {
	if s.left.Add(-1) < 0 {
		return syscall.EIO
	}
	return s.Store.Delete(ctx, name)
}

func TestASaveThatIsCutShortCountsOnlyIfAllItsPartsAreThere(t *testing.T) {
	eachStore(t, func(t *testing.T, store variable.Store) {
		quietly := variable.WithLogger(slog.New(slog.DiscardHandler))
		save := func(store variable.Store, step int) (saved bool) {
			onProcesses(t, []int{1, 1}, parallel.WithSharding(0), func(process int, d customdevice.Device) {
				err := <-variable.NewCheckpoints(store, variable.WithNewestKept(1), quietly).StartSave(t.Context(), step, newLarge(t, d, float32(step)), nil)
				if process == 0 {
					saved = err == nil
				}
			})
			return saved
		}
		step := 1
		for changes := range int64(7) { // two parts and their list are written, and then as many deleted
			kit.Equal(t, save(store, step), true)
			kit.Equal(t, stepsOfFiles(t, store), []string{fmt.Sprint("checkpoint ", step), fmt.Sprint("part ", step), fmt.Sprint("part ", step)})
			dying := dyingStore{store, &atomic.Int64{}}
			dying.left.Store(changes)
			kit.Equal(t, save(dying, step+1), changes >= 3)
			if changes >= 3 {
				step++
			}
			d := cpu.New(0)
			got := newLarge(t, d, 0)
			kit.Equal(t, kit.Must(variable.NewCheckpoints(store).Restore(t.Context(), got)).Step, step)
			kit.Equal(t, weightsOf(t, got), largeWeights(t, float32(step)))
			kit.OK(t, d.Close())
			step++
		}
	})
}

func TestACheckpointWithABadPartIsPassedOverInEveryProcess(t *testing.T) {
	for words, damage := range map[string]func(path string, earlier []string) error{
		"is missing": func(path string, _ []string) error { return os.Remove(path) },
		"checksum": func(path string, _ []string) error {
			data := kit.Must(os.ReadFile(path))
			data[len(data)/2] ^= 1
			return os.WriteFile(path, data, 0o666)
		},
		"it was saved as": func(path string, earlier []string) error {
			return os.WriteFile(path, kit.Must(os.ReadFile(earlier[1])), 0o666)
		},
	} {
		folder := t.TempDir()
		onProcesses(t, []int{1, 1}, parallel.WithSharding(0), func(process int, d customdevice.Device) {
			var log strings.Builder
			c := variable.NewCheckpoints(variable.Folder(folder), variable.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
			for step := range 2 {
				kit.Equal(t, c.Save(t.Context(), step, newLarge(t, d, float32(1+step)), nil), nil)
			}
			if parts := kit.Must(filepath.Glob(filepath.Join(folder, "part-*"))); process == 1 {
				kit.Equal(t, damage(parts[3], parts[:2]), nil)
			}
			got := newLarge(t, d, 0)
			kit.Equal(t, kit.Must(c.Restore(t.Context(), got)).Step, 0)
			kit.Equal(t, strings.Contains(log.String(), words), true)
			kit.Equal(t, weightsOf(t, got), largeWeights(t, 1))
		})
		kit.Error(t, variable.ExtractWeights(filepath.Join(folder, nameOf(1)), filepath.Join(folder, "weights")), tensor.DataLoss, words)
	}
}

func TestProcessesThatSaveToStoresOfTheirOwnAreTold(t *testing.T) {
	onProcesses(t, []int{1, 1}, parallel.WithSharding(0), func(_ int, d customdevice.Device) {
		store, all := variable.Folder(t.TempDir()), newLarge(t, d, 1)
		c := variable.NewCheckpoints(store)
		kit.Error(t, c.CheckWritable(t.Context(), all), tensor.FailedPrecondition, "give all processes one store")
		kit.Error(t, c.Save(t.Context(), 1, all, nil), tensor.FailedPrecondition, "give all processes one store")
		kit.Equal(t, len(kit.Must(store.List(t.Context()))), 0)
	})
}

func TestProcessesThatLoadRowsFromDifferentFilesAreTold(t *testing.T) {
	for _, option := range []parallel.Option{nil, parallel.WithSharding(0)} {
		folders := []string{t.TempDir(), t.TempDir()}
		onProcesses(t, []int{2}, option, func(_ int, d customdevice.Device) {
			for i, folder := range folders {
				kit.Equal(t, variable.NewCheckpoints(variable.Folder(folder)).Save(t.Context(), 1, newLarge(t, d, float32(i))[:1], nil), nil)
			}
		})
		onProcesses(t, []int{1, 1}, parallel.WithSharding(0), func(process int, d customdevice.Device) {
			err := variable.LoadWeights(t.Context(), filepath.Join(folders[process], nameOf(1)), newLarge(t, d, 0)[:1])
			kit.Error(t, err, tensor.InvalidArgument, "must agree on the file")
		})
	}
}

// A laggingStore leaves one file out of its listings.
type laggingStore struct {
	variable.Store
	hidden string
}

func (s laggingStore) List(ctx context.Context) ([]string, error) {
	names, err := s.Store.List(ctx)
	return slices.DeleteFunc(names, func(name string) bool { return name == s.hidden }), err
}

func TestOnlyPartsWhoseCheckpointIsGoneAreDeleted(t *testing.T) {
	store, all := variable.Folder(t.TempDir()), newLarge(t, sharding(t, 2), 1)
	kit.Destroy(t, all...)
	kit.OK(t, variable.NewCheckpoints(store).Save(t.Context(), 2, all, nil))
	kit.OK(t, variable.NewCheckpoints(laggingStore{store, nameOf(2)}).Save(t.Context(), 3, all, nil))
	kit.Error(t, variable.NewCheckpoints(store).Save(t.Context(), 1, all, nil), tensor.FailedPrecondition, "would be restored in place")
	kit.Equal(t, stepsOfFiles(t, store), []string{"checkpoint 2", "checkpoint 3", "part 2", "part 3"})
}

func TestAJobThatStartsClearsAwayHalfWrittenParts(t *testing.T) {
	folder := t.TempDir()
	kit.OK(t, os.WriteFile(filepath.Join(folder, ".part-000000001-abc.X.lockstep-tmp"), nil, 0o666))
	kit.Must(variable.NewCheckpoints(variable.Folder(folder)).Lock(t.Context(), nil))()
	kit.Equal(t, len(kit.Must(os.ReadDir(folder))), 0)
}

func TestAJobThatShardsNothingWritesTheFirstFormat(t *testing.T) {
	store := variable.Folder(t.TempDir())
	kit.OK(t, newPair(t, sharding(t, 2)).save(t, variable.NewCheckpoints(store), 1))
	kit.Equal(t, stepsOfFiles(t, store), []string{"checkpoint 1"})
	file := kit.Must(store.Open(t.Context(), nameOf(1)))
	defer file.Close() //nolint:errcheck // it is only read
	kit.Equal(t, bytes.Contains(kit.Must(io.ReadAll(file)), []byte(`"lockstep.format":"1"`)), true)
}

func FuzzPartList(f *testing.F) {
	f.Add(kit.Must(os.ReadFile(fixtureInParts)))
	f.Fuzz(func(t *testing.T, content []byte) {
		folder := t.TempDir()
		kit.OK(t, os.CopyFS(folder, os.DirFS(filepath.Dir(fixtureInParts))))
		path := filepath.Join(folder, nameOf(7))
		kit.OK(t, os.WriteFile(path, resealed(content), 0o666))
		d := cpu.New(0)
		defer d.Close() //nolint:errcheck // it cannot fail
		for _, err := range []error{variable.LoadWeights(t.Context(), path, newLarge(t, d, 0)), variable.ExtractWeights(path, filepath.Join(folder, "weights"))} {
			if code := tensor.CodeOf(err); code == tensor.Unknown || code == tensor.Internal {
				t.Errorf("got %v", err)
			}
		}
	})
}
