package kernel

import (
	"bytes"
	"testing"

	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

func forEachInstructionSet(t *testing.T, test func(*testing.T)) {
	t.Helper()
	defer func(before *instructionSet) { active = before }(active)
	for _, active = range usable() {
		t.Run(active.name, test)
	}
}

// guarded returns a tensor full of rubbish, and fails the test if the memory around it changes.
func guarded(t testing.TB, dtype tensor.DType, shape ...int) *tensor.Tensor {
	t.Helper()
	const margin = 64
	size := tensor.Shape(shape).Len() * dtype.Size()
	block, guard := memory.New(size+2*margin), bytes.Repeat([]byte{0xa5}, margin)
	Fill(block, guard)
	t.Cleanup(func() {
		if !bytes.HasPrefix(block, guard) || !bytes.HasSuffix(block, guard) {
			t.Errorf("a kernel wrote outside a %v tensor of shape %v", dtype, shape)
		}
	})
	result, err := tensor.WrapBytes(dtype, shape, block[margin:][:size])
	if err != nil {
		t.Fatal(err)
	}
	return result
}

func filled(t testing.TB, dtype tensor.DType, values []float64, shape ...int) *tensor.Tensor {
	t.Helper()
	result := guarded(t, dtype, shape...)
	Convert(dtype, result.Bytes(), tensor.Float64, cast[byte](values))
	return result
}

func floats(t *tensor.Tensor) []float64 {
	values := make([]float64, t.Len())
	Convert(tensor.Float64, cast[byte](values), t.DType(), t.Bytes())
	return values
}
