package tensor_test

import (
	"bytes"
	"io"
	"testing"
	"unsafe"

	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/tensor"
)

func TestNewTensorsStartOnACacheLine(t *testing.T) {
	for length := 1; length < 100_000; length += 1 + length/9 {
		zeros := kit.Must(tensor.Zeros(tensor.Uint8, length))
		for _, made := range []*tensor.Tensor{zeros, zeros.Clone(), kit.Must(tensor.New(zeros.Bytes())), kit.Must(tensor.From(zeros.Bytes()))} {
			kit.Equal(t, uintptr(unsafe.Pointer(&made.Bytes()[0]))%64, 0)
		}
	}
}

type endlessZeros struct{}

func (endlessZeros) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}

func TestTensorsPastUlimitAreResourceExhausted(t *testing.T) {
	kit.UnderUlimits(t, 300*kit.MiB, func(t *testing.T) {
		_, err := tensor.Zeros(tensor.Uint8, 400*kit.MiB)
		kit.Error(t, err, tensor.ResourceExhausted)
		idxOfAGibibyte := io.MultiReader(bytes.NewReader([]byte{0, 0, 8, 1, 0x40, 0, 0, 0}), endlessZeros{})
		_, err = dataset.ReadIDX(idxOfAGibibyte, dataset.WithLimit(1<<40))
		kit.Error(t, err, tensor.ResourceExhausted)

		for range 30 { // garbage is no reason to refuse
			kit.Must(tensor.Zeros(tensor.Uint8, 20*kit.MiB))
		}
		source := kit.Must(tensor.Zeros(tensor.Uint8, 100<<10))
		for _, allocate := range []func() (any, error){
			func() (any, error) { return tensor.Zeros(tensor.Uint8, 20*kit.MiB) },
			func() (any, error) { return tensor.New(source.Bytes()) },
			func() (any, error) { return tensor.Values[uint8](source) },
		} {
			var held []any
			for err = nil; err == nil; {
				var value any
				value, err = allocate()
				held = append(held, value)
			}
			kit.Error(t, err, tensor.ResourceExhausted, "ulimit")
			if len(held) < 5 {
				t.Errorf("only %d fitted", len(held)-1)
			}
		}
	})
}
