package kernel

import (
	"context"
	"math"
	"math/bits"

	"github.com/lockstep/lockstep/tensor"
)

// Random fills out with the elements of a random sequence from position offset on: uniform in [0, 1), or standard
// normal. The key holds three uint64s: the seed, the step and the stream.
func Random(ctx context.Context, out, key *tensor.Tensor, offset int, normal bool) error {
	if out.DType() == tensor.Float32 {
		random(ctx, elements[float32](out), elements[uint64](key), offset, normal, 24)
	} else {
		random(ctx, elements[float64](out), elements[uint64](key), offset, normal, 53)
	}
	return ctx.Err()
}

func random[T float](ctx context.Context, out []T, key []uint64, offset int, normal bool, precision int) {
	var block [4]uint64
	for i := range out {
		if i%maxRun == 0 && ctx.Err() != nil {
			return
		}
		position := offset + i
		if i == 0 || position%4 == 0 {
			block = philox([4]uint64{uint64(position / 4), key[2]}, [2]uint64{key[0], key[1]})
		}
		if !normal {
			out[i] = T(unitInterval(block[position%4], precision))
			continue
		}
		// Box–Muller: each pair of words gives a pair of values.
		radius := math.Sqrt(-2 * math.Log(1-unitInterval(block[position&2], 53)))
		sin, cos := math.Sincos(2 * math.Pi * unitInterval(block[position&2+1], 53))
		out[i] = T(radius * [2]float64{cos, sin}[position&1])
	}
}

// unitInterval keeps only as many bits as the result holds, so that rounding never gives 1.
func unitInterval(word uint64, precision int) float64 {
	return float64(word>>(64-precision)) / float64(uint64(1)<<precision)
}

// philox is the Philox4x64-10 generator of Salmon, Moraes, Dror and Shaw (2011).
func philox(counter [4]uint64, key [2]uint64) [4]uint64 {
	for range 10 {
		high0, low0 := bits.Mul64(0xD2E7470EE14C6C93, counter[0])
		high1, low1 := bits.Mul64(0xCA5A826395121157, counter[2])
		counter = [4]uint64{high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0}
		key[0] += 0x9E3779B97F4A7C15
		key[1] += 0xBB67AE8584CAA73B
	}
	return counter
}
