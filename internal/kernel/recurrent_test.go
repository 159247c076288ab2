package kernel

import (
	"math/rand/v2"
	"testing"

	"github.com/lockstep/lockstep/tensor"
)

// lstmResults returns all that a pass forward and one back give, with the gates in the place of the inputs.
func lstmResults(t *testing.T, width int) []*tensor.Tensor {
	const rows, positions = 3, 5
	rng := rand.New(rand.NewPCG(1, 2))
	random := func(shape ...int) *tensor.Tensor { return randomArray(rng, tensor.Float32, shape...).tensor(t) }
	s := Scan{Weight: random(4*width, width), Mask: filled(t, tensor.Bool, []float64{1, 1, 1, 1, 1, 1, 0, 1, 1, 0, 0, 1, 1, 1, 1}, rows, positions)}
	saved := History{random(rows, positions, 4*width), random(rows, positions, width), random(rows, positions, width)}
	outputs, hidden, memory := random(rows, positions, width), random(rows, width), random(rows, width)
	if err := s.LSTM(t.Context(), outputs, hidden, memory, saved, saved.Gates); err != nil {
		t.Fatal(err)
	}
	results := []*tensor.Tensor{outputs, hidden.Clone(), memory.Clone(), saved.Gates.Clone(), saved.Hidden, saved.Cell}
	if err := s.LSTMGradient(t.Context(), saved.Gates, hidden, memory, saved, outputs); err != nil {
		t.Fatal(err)
	}
	return append(results, saved.Gates, hidden, memory)
}

func TestAFusedLSTMCellHasTheBitsOfItsLoops(t *testing.T) {
	for _, width := range []int{8, 16, 24, 64, 112} {
		forEachSet(func() {
			got, plain := lstmResults(t, width), *active
			plain.lstm, plain.lstmGradient, active = nil, nil, &plain
			for i, want := range lstmResults(t, width) {
				if !got[i].Equal(want) {
					t.Errorf("result %d for %d features differs with %s", i, width, active.name)
				}
			}
		})
	}
}
