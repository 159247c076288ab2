package kernel

import (
	"context"
	"math"

	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/internal/elementary"
	"github.com/lockstep/lockstep/tensor"
)

// Random fills out with the elements of a random sequence from position offset on: uniform in [0, 1), or standard
// normal. The key holds three uint64s: the seed, the step and the stream.
func Random(ctx context.Context, out, key *tensor.Tensor, offset int, normal bool) error {
	k := philoxKey(elements[uint64](key))
	switch single := out.DType() == tensor.Float32; {
	case single && normal:
		draw(ctx, elements[float32](out), k, uint64(offset), normals32)
	case single:
		draw(ctx, elements[float32](out), k, uint64(offset), uniforms32)
	case normal:
		draw(ctx, elements[float64](out), k, uint64(offset), normals64)
	default:
		draw(ctx, elements[float64](out), k, uint64(offset), uniforms64)
	}
	return ctx.Err()
}

// A distribution turns whole blocks of random words into as many values.
type distribution[T float] func(w *workspace, out []T, words []uint64)

func draw[T float](ctx context.Context, out []T, key philoxKey, position uint64, convert distribution[T]) {
	if len(out) <= maxRun { // this spares a small draw the closure's allocation
		drawPart(ctx, out, key, position, convert)
		return
	}
	cores.Share(ctx, ceilDiv(len(out), maxRun), func(part int) {
		start := part * maxRun
		stop := min(start+maxRun, len(out))
		drawPart(ctx, out[start:stop], key, position+uint64(start), convert)
	})
}

// roundWords is how many words are drawn at a time: so few that they and their values stay in the first cache.
const roundWords = 1024

// drawPart converts whole blocks, and keeps the values that lie in out.
func drawPart[T float](ctx context.Context, out []T, key philoxKey, position uint64, convert distribution[T]) {
	if ctx.Err() != nil {
		return
	}
	w := takeWorkspace(tensor.DTypeOf[T]())
	defer w.release()
	block, skipped := position/blockWords, int(position%blockWords)
	for len(out) > 0 {
		n := min(roundUp(skipped+len(out), blockWords), roundWords)
		words := cast[uint64](w.area(forPartials, 8*n))
		key.fill(words, block)
		if skipped == 0 && n <= len(out) {
			convert(w, out[:n], words)
		} else {
			values := cast[T](w.area(forEdge, n*w.size))
			convert(w, values, words)
			copy(out, values[skipped:])
		}
		out = out[min(n-skipped, len(out)):]
		block += uint64(n / blockWords)
		skipped = 0
	}
}

// uniforms32 keeps only as many bits as a value holds, so that rounding never gives 1.
func uniforms32(_ *workspace, out []float32, words []uint64) {
	out = out[:len(words)]
	for i, word := range words {
		out[i] = float32(int32(word>>40)) * 0x1p-24
	}
}

func uniforms64(_ *workspace, out []float64, words []uint64) {
	for i, word := range words {
		out[i] = unitInterval(word)
	}
}

func unitInterval(word uint64) float64 { return float64(float64(word>>11) * 0x1p-53) }

// normals64 is the Box–Muller transform. Each pair of words gives a radius and an angle, and so a pair of values.
func normals64(_ *workspace, out []float64, words []uint64) {
	for i := 0; i < len(words); i += 2 {
		radius := math.Sqrt(-2 * elementary.Log(1-unitInterval(words[i])))
		halfTurns := float64(2 * unitInterval(words[i+1]))
		out[i] = radius * elementary.CosPi(halfTurns)
		out[i+1] = radius * elementary.CosPi(halfTurns-0.5)
	}
}

// normals32 gives the values of normals64, within a few units in the last place of their radius. It narrows the words to
// the operands of normal32.
func normals32(w *workspace, out []float32, words []uint64) {
	distances := w.area(forLeft, 4*len(words))
	angles := w.area(forRight, 4*len(words))
	distancePairs, anglePairs := cast[[2]float32](distances), cast[[2]uint32](angles)
	for i, pair := range cast[[2]uint64](words) {
		distance := float32(int64(pair[0]) >> 11)
		angle := uint32(pair[1] >> 32)
		distancePairs[i] = [2]float32{distance, distance}
		anglePairs[i] = [2]uint32{angle, angle - quarterTurn}
	}
	active.loops[boxMuller][tensor.Float32](&cast[byte](out)[0], &distances[0], &angles[0], nil, len(words), 0)
}

// quarterTurn is a right angle, where 2³² is a whole turn.
const quarterTurn = 1 << 30

// normal32 returns √(-2·log(1 - u))·cos(angle). Its first operand holds the bits of a float32: 2⁵³ times u, or from ½ on
// times u - 1. That distance from the nearer end keeps its precision both for tiny radii and in the tails.
func normal32(distance, angle uint32) float32 {
	step := float32(math.Float32frombits(distance) * -0x1p-53)
	end := float32(1)
	if step > 0 {
		end = 0
	}
	radius := float32(math.Sqrt(float64(-2 * logOfSum(end, step))))
	return radius * cosOfTurn(int32(angle))
}

// cosOfTurn takes an angle in which 2³² is a whole turn. It sums the Taylor series of the sine of π/2 - |angle|.
func cosOfTurn(angle int32) float32 {
	magnitude := angle ^ angle>>31 // 1 short if negative, which is far below what the result resolves
	x := float32(float32(quarterTurn-magnitude) * (math.Pi / 2 / quarterTurn))
	square := float32(x * x)
	series := polynomial(square, 1.0/6227020800, -1.0/39916800, 1.0/362880, -1.0/5040, 1.0/120, -1.0/6)
	return x + float32(x*float32(square*series))
}
