//go:build !purego

package kernel

import (
	"golang.org/x/sys/cpu"

	"github.com/lockstep/lockstep/tensor"
)

func fastest() *instructionSet {
	set := portable()
	if !cpu.X86.HasAVX2 || !cpu.X86.HasFMA {
		return set
	}
	set.name = "avx2"
	for op, loops := range map[Op][2]loop{
		Add:          {addFloat32AVX2, addFloat64AVX2},
		Sub:          {subFloat32AVX2, subFloat64AVX2},
		Mul:          {mulFloat32AVX2, mulFloat64AVX2},
		Div:          {divFloat32AVX2, divFloat64AVX2},
		Maximum:      {maximumFloat32AVX2, maximumFloat64AVX2},
		Minimum:      {minimumFloat32AVX2, minimumFloat64AVX2},
		Sqrt:         {sqrtFloat32AVX2, sqrtFloat64AVX2},
		Relu:         {reluFloat32AVX2, reluFloat64AVX2},
		ReluGradient: {reluGradientFloat32AVX2, reluGradientFloat64AVX2},
		MulAdd:       {mulAddFloat32AVX2, mulAddFloat64AVX2},
	} {
		set.loops[op][tensor.Float32], set.loops[op][tensor.Float64] = loops[0], loops[1]
	}
	set.loops[Exp][tensor.Float32] = expFloat32AVX2
	set.loops[Add][tensor.Int32], set.loops[Add][tensor.Uint32] = addInt32AVX2, addInt32AVX2
	set.loops[Add][tensor.Int64], set.loops[Add][tensor.Uint64] = addInt64AVX2, addInt64AVX2
	set.tiles[tensor.Float32] = [...]tileLoop{
		nil, tiles1Float32AVX2, tiles2Float32AVX2, tiles3Float32AVX2, tiles4Float32AVX2, tiles5Float32AVX2, tiles6Float32AVX2,
	}
	set.tiles[tensor.Float64] = [...]tileLoop{
		nil, tiles1Float64AVX2, tiles2Float64AVX2, tiles3Float64AVX2, tiles4Float64AVX2, tiles5Float64AVX2, tiles6Float64AVX2,
	}
	set.uint8ToFloat32 = uint8ToFloat32AVX2
	set.stream = streamAVX2
	set.packPanels = packPanelsAVX2
	set.transposeStrip = transposeStripAVX2
	return set
}
