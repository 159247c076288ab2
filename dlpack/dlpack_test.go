package dlpack

import (
	"cmp"
	"io"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"testing"
	"unsafe"

	"go.uber.org/goleak"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// produced stands for another runtime's int32 tensor over 0, 1, 2 and so on, and counts the calls of its deleter.
func produced(shape, strides []int64, change func(*dlTensor)) (m *Versioned, deleted *int) {
	values, deleted := make([]int32, 64), new(int)
	for i := range values {
		values[i] = int32(i)
	}
	m = kit.Must(newExport[Versioned](kit.Must(tensor.Wrap(values)), 0, func() { *deleted++ }))
	m.tensor.rank, m.tensor.shape, m.tensor.strides = int32(len(shape)), unsafe.SliceData(shape), unsafe.SliceData(strides)
	if change != nil {
		change(&m.tensor)
	}
	return m, deleted
}

func needCallbacks(t *testing.T) { kit.Need(t, deleter() != 0, "a system that can call C") }

func roundTrip[M Managed](t *testing.T, want *tensor.Tensor) {
	got, release, err := Import(kit.Must(Export[M](want)))
	defer release()
	if !got.Equal(want) || want.Len() > 0 && &got.Bytes()[0] != &want.Bytes()[0] {
		t.Errorf("%v%v came back as %v, or as a copy, with error %v", want.DType(), want.Shape(), got, err)
	}
}

func TestEveryTypeAndShapeComesBackWithoutACopy(t *testing.T) {
	needCallbacks(t)
	for dtype := tensor.Bool; dtype <= tensor.Float64; dtype++ {
		for _, shape := range [][]int{{}, {4}, {4, 3, 2}, {4, 0, 2}} {
			value := kit.Must(tensor.Zeros(dtype, shape...))
			copy(value.Bytes(), []byte{1, 0, 1})
			roundTrip[Versioned](t, value)
			roundTrip[Legacy](t, value)
		}
	}
}

// checkAligned takes over an export of want.
func checkAligned(t *testing.T, m *Versioned, want *tensor.Tensor) {
	t.Helper()
	kit.Equal(t, []uint64{uint64(uintptr(m.tensor.data) % 64), m.tensor.byteOffset}, []uint64{0, 0})
	got, release, err := Import(m)
	defer release()
	kit.OK(t, err)
	kit.Equal(t, got, want)
}

func TestExportsAreAlignedWhereverTheirTensorsLie(t *testing.T) {
	needCallbacks(t)
	values := make([]float32, 80)
	for i := range values {
		values[i] = float32(i)
	}
	for start := range 17 {
		for _, length := range []int{0, 1, 3, 10, 33} {
			view := kit.Must(tensor.Wrap(values[start:][:length]))
			for _, value := range []*tensor.Tensor{view, view.Clone(), tensor.Scalar(uint8(start))} {
				m, legacy := kit.Must(Export[Versioned](value)), kit.Must(Export[Legacy](value))
				shared := value.Len() == 0 || m.tensor.data == unsafe.Pointer(&value.Bytes()[0])
				kit.Equal(t, m.flags, map[bool]uint64{true: readOnly, false: isCopied}[shared])
				checkAligned(t, m, value)
				kit.Equal(t, uintptr(legacy.tensor.data)%64, 0)
				Delete(legacy)
			}
		}
	}
}

func TestExportsOfHandlesAreAligned(t *testing.T) {
	needCallbacks(t)
	for _, d := range []customdevice.Device{kit.CPU(t, 0), kit.Parallel(t, 2), kit.Async(t, &kit.CopyOnly{})} {
		for length := range 20 {
			m, deleted := produced([]int64{int64(length)}, nil, func(d *dlTensor) { d.byteOffset = 4 })
			var handles []ops.Handle
			kit.Run(t, d, func(s *ops.Scope) {
				x := ops.Cast(s, ops.Iota(s, length), tensor.Float32)
				for _, h := range []ops.Handle{x, ops.Slice(s, x, 0, length/2, ops.End), ops.Sum(s, x), ops.Const(s, int8(length)), ImportHandle(s, m)} {
					handles = append(handles, s.Keep(h))
				}
			})
			for _, h := range handles {
				exported, want := kit.Must(ExportHandle[Versioned](t.Context(), h)), kit.Must(h.Read(t.Context()))
				h.Release()
				checkAligned(t, exported, want)
			}
			kit.Equal(t, *deleted, 1)
		}
	}
}

func TestAnExportOutlivesItsDevice(t *testing.T) {
	needCallbacks(t)
	const length = 1 << 20
	d := cpu.New(0)
	var h ops.Handle
	kit.Run(t, d, func(s *ops.Scope) { h = s.Keep(ops.Fill(s, tensor.Float32, 7, length)) })
	m := kit.Must(ExportHandle[Versioned](t.Context(), h))
	h.Release()
	kit.OK(t, d.Close())
	runtime.GC()
	checkAligned(t, m, kit.Must(tensor.Wrap(slices.Repeat([]float32{7}, length))))
}

func TestAnExportOutlivesItsHandleUntilItsDeleterRuns(t *testing.T) {
	needCallbacks(t)
	d := kit.CPU(t, 0)
	var h ops.Handle
	kit.Run(t, d, func(s *ops.Scope) { h = s.Keep(ops.Fill(s, tensor.Float32, 7, 4, 3, 2)) })
	m, again := kit.Must(ExportHandle[Versioned](t.Context(), h)), kit.Must(ExportHandle[Legacy](t.Context(), h))
	kit.Equal(t, []any{unsafe.Slice(m.tensor.strides, 3), m.flags, m.tensor.data == again.tensor.data}, []any{[]int64{6, 2, 1}, uint64(readOnly), true})
	Delete(again)
	h.Release()
	kit.Run(t, d, func(s *ops.Scope) { ops.Fill(s, tensor.Float32, 0, 4, 3, 2) }) // would take the memory, if it were free
	runtime.GC()
	kit.Equal(t, unsafe.Slice((*float32)(m.tensor.data), 24), slices.Repeat([]float32{7}, 24))
	Delete(m)
	_, err := ExportHandle[Versioned](t.Context(), h)
	kit.Error(t, err, tensor.FailedPrecondition, "released")
}

func TestAnImportedHandleSharesMemoryUntilItsLastUse(t *testing.T) {
	needCallbacks(t)
	m, deleted := produced([]int64{3}, nil, nil)
	var part ops.Handle
	kit.Run(t, kit.Parallel(t, 2), func(s *ops.Scope) { part = s.Keep(parallel.Unpack(s, ops.Reshape(s, ImportHandle(s, m), 1, 3))[1]) })
	back := kit.Must(ExportHandle[Legacy](t.Context(), part))
	kit.Is(t, part, [][]int32{{0, 1, 2}})
	part.Release()
	kit.Equal(t, []any{back.tensor.data == m.tensor.data, *deleted}, []any{true, 0})
	Delete(back)
	kit.Equal(t, *deleted, 1)

	for _, d := range []customdevice.Device{kit.Async(t, &kit.CopyOnly{}), kit.Failing(kit.CPU(t, 0), "Upload", io.EOF), kit.CPU(t, 0, cpu.WithMemoryLimit(1))} {
		m, deleted = produced([]int64{3}, nil, nil)
		_ = kit.Try(t, d, func(s *ops.Scope) { s.Keep(ImportHandle(s, m)) }) // whether or not it fails
		kit.Equal(t, *deleted, 1)
	}
}

func TestStridesAndOffsetsAreNeverMisread(t *testing.T) {
	needCallbacks(t)
	for _, c := range []struct {
		shape, strides []int64
		offset         uint64
		want           any
		shared         bool
	}{
		{[]int64{2, 2}, nil, 8, [][]int32{{2, 3}, {4, 5}}, true},
		{[]int64{1, 2, 1}, []int64{-99, 1, 0}, 0, [][][]int32{{{0}, {1}}}, true},
		{[]int64{2, 2}, []int64{1, 2}, 0, [][]int32{{0, 2}, {1, 3}}, false},
		{[]int64{2, 2}, []int64{0, -3}, 20, [][]int32{{5, 2}, {5, 2}}, false},
		{[]int64{2}, nil, 3, []int32{1 << 8, 2 << 8}, false},
	} {
		m, deleted := produced(c.shape, c.strides, func(d *dlTensor) { d.byteOffset = c.offset })
		got, release, err := Import(m)
		kit.OK(t, err)
		kit.Equal(t, got, kit.Must(tensor.From(c.want)))
		kit.Equal(t, unsafe.Pointer(&got.Bytes()[0]) == unsafe.Add(m.tensor.data, c.offset), c.shared)
		release()
		release()
		kit.Equal(t, *deleted, 1)
	}
	m, _ := produced([]int64{3}, []int64{4}, func(d *dlTensor) { d.dtype = dataTypes[tensor.Bool] })
	got, release, _ := Import(m)
	defer release()
	kit.Equal(t, got, kit.Must(tensor.From([]bool{false, true, true})))
}

func TestWhatCannotBeReadIsRefusedAndDeleted(t *testing.T) {
	needCallbacks(t)
	for words, change := range map[string]func(*dlTensor){
		"code 5":          func(d *dlTensor) { d.dtype.code = 5 },
		"4 lanes":         func(d *dlTensor) { d.dtype.lanes = 4 },
		"0 bits":          func(d *dlTensor) { d.dtype = dataType{} },
		"type 2":          func(d *dlTensor) { d.deviceType = 2 },
		"-1 axes":         func(d *dlTensor) { d.rank = -1 },
		"their lengths":   func(d *dlTensor) { d.shape = nil },
		"negative length": func(d *dlTensor) { *d.shape = -1 },
		"overflows":       func(d *dlTensor) { *d.shape = 1 << 62 },
		"strides [-46":    func(d *dlTensor) { *d.strides = -1 << 62 },
		"offset 184":      func(d *dlTensor) { d.byteOffset = math.MaxUint64 },
		"data, offset 0":  func(d *dlTensor) { d.data = nil },
	} {
		m, deleted := produced([]int64{2, 2}, []int64{2, 1}, change)
		_, _, err := Import(m)
		kit.Error(t, err, tensor.InvalidArgument, words)
		kit.Equal(t, *deleted, 1)
	}
	m, deleted := produced(nil, nil, nil)
	m.major = 2
	_, _, err := Import(m)
	kit.Error(t, err, tensor.FailedPrecondition, "version 2")
	kit.Equal(t, *deleted, 1)
	_, _, err = Import[Legacy](nil)
	kit.Error(t, err, tensor.InvalidArgument, "nil")
}

func TestNumPySharesMemoryBothWays(t *testing.T) {
	python := cmp.Or(os.Getenv("LOCKSTEP_TEST_PYTHON"), "python3")
	kit.Need(t, exec.Command(python, "-c", "import numpy; numpy.ones(1).__dlpack__(max_version=(1, 0))").Run() == nil, "a Python with NumPy 2.1, as LOCKSTEP_TEST_PYTHON")
	kit.Program(t, "cc")
	t.Setenv("CGO_ENABLED", "1")
	library := filepath.Join(t.TempDir(), "bridge.so")
	for _, command := range [][]string{{"go", "build", "-buildmode=c-shared", "-o", library, "./testdata/bridge"}, {python, "-B", "testdata/exchange.py", library}} {
		if out, err := exec.CommandContext(t.Context(), command[0], command[1:]...).CombinedOutput(); err != nil {
			t.Fatalf("%v:\n%s", err, out)
		}
	}
}
