package kernel

import (
	"context"

	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/tensor"
)

// An AttentionGradient is an attention on the way back. It computes each block of scores again.
type AttentionGradient struct {
	Attention
	Outer          *tensor.Tensor // the gradient of the result
	Largest, Total *tensor.Tensor // as Forward gave them
	Baseline       *tensor.Tensor // for each query, what is taken off the gradients of all its weights
}

// Run gives the gradients of the queries, keys and values.
func (g *AttentionGradient) Run(ctx context.Context, ofQueries, ofKeys, ofValues *tensor.Tensor) error {
	if ofQueries.DType() == tensor.Float32 {
		return attendBackward[float32](ctx, g, ofQueries, ofKeys, ofValues)
	}
	return attendBackward[float64](ctx, g, ofQueries, ofKeys, ofValues)
}

// AttentionShares returns among how many the blocks of a key head are dealt out, each with sums of its own for the keys and values.
// Several let one long sequence use several cores. A change to their number changes results.
func AttentionShares(blocks int) int { return min(max(blocks/16, 1), 8) }

func attendBackward[T float](ctx context.Context, g *AttentionGradient, ofQueries, ofKeys, ofValues *tensor.Tensor) error {
	z := g.sizes()
	if z.examples*z.queries*z.keys == 0 {
		for _, t := range []*tensor.Tensor{ofQueries, ofKeys, ofValues} {
			clear(t.Bytes())
		}
		return nil
	}
	shares, length := AttentionShares(z.blocks()), carved(z.keys*z.size, z.keys*z.valueSize)
	return inParts(ctx, ofKeys.DType(), z.examples*z.keyHeads, 3*z.cost(), func(w *workspace, _, start, stop int) {
		sums := scratch[T](w, forPartials, shares*length)
		for keyHead := start; keyHead < stop && ctx.Err() == nil; keyHead++ {
			cores.Share(ctx, shares, func(share int) {
				own := takeWorkspace(w.dtype)
				defer own.release()
				b := newBackwardBlock(own, g, sums[share*length:][:length])
				for block := share; block < z.blocks() && ctx.Err() == nil; block += shares {
					b.begin(keyHead, block)
					b.run(ctx, ofQueries)
				}
			})
			total := rowMathOf[T](w).foldRows(Add, sums, sums, length, 1)
			storeKeyHead(ofKeys, carve(&total, z.keys*z.size), keyHead)
			storeKeyHead(ofValues, carve(&total, z.keys*z.valueSize), keyHead)
		}
	})
}

// storeKeyHead copies the vectors of one key head, which is counted over all examples, to their places.
func storeKeyHead[T float](t *tensor.Tensor, vectors []T, keyHead int) {
	shape := t.Shape()
	keys, heads, size := shape[1], shape[2], shape[3]*t.DType().Size()
	copyRows(t.Bytes()[(keyHead/heads*keys*heads+keyHead%heads)*size:], heads*size, cast[byte](vectors), size, keys, size)
}

// A backwardBlock is a queryBlock on the way back. The gradient of the result and the baseline are divided by the total, so the
// exponentials can stand for the weights.
type backwardBlock[T float] struct {
	*queryBlock[T]
	*AttentionGradient
	keySums, valueSums []T // the gradients of the whole key head, so far

	outerTurned            []T
	queryPanels, outerRows []T // right operands with a row for each query
	columns                []T // the queries' gradients
	bias                   []T
	factors                []T // a block, for the dropout
}

func newBackwardBlock[T float](w *workspace, g *AttentionGradient, sums []T) *backwardBlock[T] {
	z, panel := g.sizes(), 2*w.lanes()
	lengths := []int{
		z.valueSize * blockQueries, roundUp(z.size, panel) * blockQueries, roundUp(z.valueSize, panel) * blockQueries,
		z.size * blockQueries, blockQueries, blockKeys * blockQueries,
	}
	b := &backwardBlock[T]{queryBlock: newQueryBlock[T](w, &g.Attention, lengths...), AttentionGradient: g}
	for i, area := range []*[]T{&b.outerTurned, &b.queryPanels, &b.outerRows, &b.columns, &b.bias, &b.factors} {
		*area = carve(&b.memory, lengths[i])
	}
	clear(sums)
	b.keySums, b.valueSums = carve(&sums, z.keys*z.size), carve(&sums, z.keys*z.valueSize)
	return b
}

func (b *backwardBlock[T]) run(ctx context.Context, ofQueries *tensor.Tensor) {
	a := b.queryBlock.Attention
	b.prepare()
	columns, maxima := b.columns[:b.size*b.width], b.maxima[:patternRows*b.width]
	clear(columns)
	for keys := range b.eachKeys {
		if ctx.Err() != nil {
			return
		}
		weights := b.score(keys)
		b.applyRepeated(expBelow, weights, maxima)
		ofScores := b.throughValues(weights, keys)
		b.spread(b.keySums, keys, ofScores, b.queryPanels, b.size)
		b.mix(columns, a.Keys, keys, ofScores, b.size)
	}
	b.applyScalar(Mul, columns, columns, T(a.Scale))
	b.scatterTurned(ofQueries, columns, b.size)
}

// throughValues adds to the gradients of some keys' values, and returns those of their scores. It overwrites the weights.
func (b *backwardBlock[T]) throughValues(weights []T, keys interval) (ofScores []T) {
	a := b.queryBlock.Attention
	if a.Dropout == 0 {
		b.spread(b.valueSums, keys, weights, b.outerRows, b.valueSize)
		p := b.pairing(weights, a.Values, keys, b.outerTurned, b.valueSize)
		p.bias, p.multiply = cast[byte](b.bias), true
		b.w.compute(p)
		return weights
	}
	ofScores, factors := b.spare[:len(weights)], b.survivors(b.factors, keys)
	b.w.compute(b.pairing(ofScores, a.Values, keys, b.outerTurned, b.valueSize))
	b.apply(Mul, ofScores, ofScores, factors)
	b.applyRepeated(Add, ofScores, b.repeated(b.pattern, b.bias))
	b.apply(Mul, ofScores, ofScores, weights)
	b.apply(Mul, weights, weights, factors)
	b.spread(b.valueSums, keys, weights, b.outerRows, b.valueSize)
	return ofScores
}

// prepare lays out what belongs to the queries, which begin has left in rows.
func (b *backwardBlock[T]) prepare() {
	b.packRows(b.queryPanels, b.size)
	outer := b.gather(b.Outer, b.valueSize)
	largest, total, baseline := elements[T](b.Largest), elements[T](b.Total), elements[T](b.Baseline)
	clear(b.bias)
	clear(b.pattern[:b.width])
	for i, place := range b.places[:b.count] {
		own := outer[i*b.valueSize:][:b.valueSize]
		b.applyScalar(Mul, own, own, 1/total[place])
		b.bias[i], b.pattern[i] = -baseline[place]/total[place], largest[place]
	}
	b.repeated(b.maxima, b.pattern)
	b.packRows(b.outerRows, b.valueSize)
	b.packTurned(b.outerTurned, b.valueSize)
}

func (b *backwardBlock[T]) packRows(packed []T, size int) {
	b.w.packInto(cast[byte](packed), matrix{data: cast[byte](b.rows), stride: size}, 0, 0, b.count, size)
}

// spread adds to each key's vector the queries' packed ones, weighted by a block.
func (b *backwardBlock[T]) spread(sums []T, keys interval, block, packed []T, size int) {
	panel, row := 2*b.w.tiler().vector, size*b.w.size
	b.w.compute(&product{
		c: cast[byte](sums[keys.first*size:]), a: cast[byte](block), b: cast[byte](packed), add: true,
		rows: keys.count, width: row, cRow: row, aRow: b.width * b.w.size,
		depth: b.count, aStep: b.w.size, bStep: panel, bPanel: b.count * panel, segments: 1, planes: 1,
	})
}
