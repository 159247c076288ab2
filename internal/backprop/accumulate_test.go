package backprop_test

import (
	"testing"

	traced "github.com/lockstep/lockstep/function"
	"github.com/lockstep/lockstep/internal/backprop"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
)

func TestAPartialPassesThroughATracedFunction(t *testing.T) {
	d := kit.Parallel(t, 2)
	w, unused := kit.Variable(t, d, "w", float32(2)), kit.Variable(t, d, "unused", float32(0))
	addPart := traced.New("part", func(s scope, in []handle) []handle {
		partial, _ := backprop.AddPart(s, in[1:], backprop.Mode{}, func(s scope) handle {
			return ops.Sum(s, ops.Mul(s, in[0], ops.Mul(s, w.Read(s), w.Read(s))))
		}, w, unused)
		return partial
	})
	kit.Run(t, d, func(s scope) {
		var partial backprop.Partial
		for _, part := range [][]float32{{1, 2, 3}, {4}, {5}} {
			partial = addPart.Call(s, append([]handle{parallel.Shard(s, part)}, partial...)...)
		}
		total, gradients := partial.Total(s)
		kit.Is(t, total, float32(15*2*2))
		kit.Is(t, gradients[0], float32(15*2*2))
		kit.Equal(t, gradients[1].IsZero(), true)
	})
	kit.Refused(t, d, func(s scope) { backprop.Partial{}.Total(s) }, "no parts")
	kit.Refused(t, d, func(s scope) {
		partial, _ := backprop.AddPart(s, nil, backprop.Mode{}, w.Read, w)
		backprop.AddPart(s, partial, backprop.Mode{}, w.Read, w, unused)
	}, "same sources")
}
