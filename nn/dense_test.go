package nn_test

import (
	"testing"

	"github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/nn"
)

func TestDenseLayersAgreeWithPyTorch(t *testing.T) {
	checkReferences(t, "testdata/dense.safetensors", func(b *nn.Builder, name string) function.Body {
		return forward(nn.NewDense(b.WithoutBias(), name, 4, 3))
	})
}
