package kernel

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

// Attention goes through the scores a block at a time, so its memory is linear in the length. A block has a row for each key
// and a column for each query. A softmax then combines whole rows, lane by lane, in an order that no vector width changes.
// The queries that share a key head lie side by side, position by position, so that they read its keys once.

// The sizes of a block. Sums are cut between blocks, so a change to them changes results.
const (
	blockQueries = 64
	blockKeys    = 96
)

// patternRows is how often a value for each query is repeated, so that one call of a loop covers as many rows.
const patternRows = 8

// An Attention is the operands and attributes of one. Its tensors are [examples, positions, heads, size].
type Attention struct {
	Queries, Keys, Values *tensor.Tensor
	Mask                  *tensor.Tensor // bools or terms, which broadcast to [examples, heads, queries, keys]
	Seeds                 *tensor.Tensor // of the dropout: uint64s that broadcast to [examples, queries, heads]
	Scale, Dropout        float64
	Causal                bool
}

// Forward gives the result, and for each query the largest score and the total of the exponentials of the scores less that.
func (a *Attention) Forward(ctx context.Context, out, largest, total *tensor.Tensor) error {
	if out.DType() == tensor.Float32 {
		return attendForward[float32](ctx, a, out, largest, total)
	}
	return attendForward[float64](ctx, a, out, largest, total)
}

// attentionSizes are the lengths of an attention's axes.
type attentionSizes struct {
	examples, queries, keys int
	heads, keyHeads         int
	size, valueSize         int
}

func (a *Attention) sizes() attentionSizes {
	q, v := a.Queries.Shape(), a.Values.Shape()
	return attentionSizes{examples: q[0], queries: q[1], keys: v[1], heads: q[2], keyHeads: v[2], size: q[3], valueSize: v[3]}
}

// group returns how many heads share a key head.
func (z attentionSizes) group() int { return z.heads / z.keyHeads }

// blocks returns how many blocks the queries of one key head fill.
func (z attentionSizes) blocks() int { return ceilDiv(z.queries*z.group(), blockQueries) }

func (z attentionSizes) cost() int {
	return z.examples * z.heads * z.queries * (z.keys + 8) * (z.size + z.valueSize + 2*elementCost)
}

// A queryBlock works on some queries of one key head, and then on others.
type queryBlock[T float] struct {
	*Attention
	attentionSizes
	rowMath[T]
	w       *workspace
	product product

	example, keyHead int
	first, count     int               // among the queries of the key head
	width            int               // the count in whole vectors, which is the length of every row
	places           [blockQueries]int // of the queries, among all of the tensor's vectors
	visible          interval          // of keys: no query sees another

	masking[T]
	rows, turned    []T // a vector for each query, and the queries as the right operand of a product
	scores, spare   []T // a block each
	pattern, maxima []T // the second is the queries' largest scores, repeated
	memory          []T // what the caller asked for
}

// newQueryBlock sets aside more memory of the given lengths, for the caller to carve.
func newQueryBlock[T float](w *workspace, a *Attention, more ...int) *queryBlock[T] {
	b := &queryBlock[T]{Attention: a, attentionSizes: a.sizes(), rowMath: rowMathOf[T](w), w: w}
	b.masking = newMasking[T](a, b.attentionSizes)
	const block, pattern = blockKeys * blockQueries, patternRows * blockQueries
	rows, turned := blockQueries*max(b.size, b.valueSize), blockQueries*b.size
	b.memory = scratch[T](w, forPartials, carved(rows, turned, block, block, pattern, pattern)+carved(more...))
	b.rows, b.turned = carve(&b.memory, rows), carve(&b.memory, turned)
	b.scores, b.spare = carve(&b.memory, block), carve(&b.memory, block)
	b.pattern, b.maxima = carve(&b.memory, pattern), carve(&b.memory, pattern)
	return b
}

// begin turns to a block of the queries of a key head, which is counted over all examples. It leaves them, scaled, in rows.
func (b *queryBlock[T]) begin(keyHead, block int) {
	group := b.group()
	b.example, b.keyHead, b.first = keyHead/b.keyHeads, keyHead%b.keyHeads, block*blockQueries
	b.count = min(blockQueries, b.queries*group-b.first)
	b.width = roundUp(b.count, b.w.lanes())
	position, member := b.first/group, b.first%group
	for i := range b.count {
		head := b.keyHead*group + member
		b.places[i] = (b.example*b.queries+position)*b.heads + head
		b.locate(i, position, head)
		if member++; member == group {
			position, member = position+1, 0
		}
	}
	b.visible = b.visibleKeys()
	rows := b.gather(b.Queries, b.size)
	b.applyScalar(Mul, rows, rows, T(b.Scale))
	b.packTurned(b.turned, b.size)
}

// gather copies each query's vector of a tensor to rows.
func (b *queryBlock[T]) gather(t *tensor.Tensor, size int) []T {
	all := elements[T](t)
	for i, place := range b.places[:b.count] {
		copy(b.rows[i*size:][:size], all[place*size:])
	}
	return b.rows[:b.count*size]
}

// packTurned lays rows out as a right operand with a column for each query.
func (b *queryBlock[T]) packTurned(packed []T, size int) {
	b.w.packInto(cast[byte](packed), matrix{cast[byte](b.rows), size, true}, 0, 0, size, b.count)
}

// scatterTurned stores each query's column as its vector of a tensor.
func (b *queryBlock[T]) scatterTurned(t *tensor.Tensor, columns []T, size int) {
	transpose(b.w.size, cast[byte](b.rows), size, cast[byte](columns), b.width, size, b.count)
	all := elements[T](t)
	for i, place := range b.places[:b.count] {
		copy(all[place*size:][:size], b.rows[i*size:])
	}
}

// eachKeys yields the visible keys, a block at a time.
func (b *queryBlock[T]) eachKeys(yield func(interval) bool) {
	stop := b.visible.first + b.visible.count
	for start := b.visible.first; start < stop; start += blockKeys {
		if !yield(interval{start, min(blockKeys, stop-start)}) {
			return
		}
	}
}

// ofKeys returns the key head's vectors of a tensor from some key on, and the bytes from each to the next.
func (b *queryBlock[T]) ofKeys(t *tensor.Tensor, key, size int) (data []byte, stride int) {
	return t.Bytes()[((b.example*b.keys+key)*b.keyHeads+b.keyHead)*size*b.w.size:], b.keyHeads * size * b.w.size
}

// pairing is the product that sets a block to those of some keys' vectors with the queries' packed ones.
func (b *queryBlock[T]) pairing(block []T, t *tensor.Tensor, keys interval, packed []T, size int) *product {
	panel, row := 2*b.w.tiler().vector, b.width*b.w.size
	b.product = product{
		c: cast[byte](block), b: cast[byte](packed),
		rows: keys.count, width: row, cRow: row, depth: size, aStep: b.w.size, bStep: panel, bPanel: size * panel, segments: 1, planes: 1,
	}
	b.product.a, b.product.aRow = b.ofKeys(t, keys.first, size)
	return &b.product
}

// mix adds to each query's column the keys' vectors, weighted by a block.
func (b *queryBlock[T]) mix(columns []T, t *tensor.Tensor, keys interval, block []T, size int) {
	row := b.width * b.w.size
	p := product{
		c: cast[byte](columns), b: cast[byte](block), add: true,
		rows: size, width: row, cRow: row, depth: keys.count, aRow: b.w.size, bStep: row, bPanel: 2 * b.w.tiler().vector, segments: 1, planes: 1,
	}
	p.a, p.aStep = b.ofKeys(t, keys.first, size)
	b.w.compute(&p)
}

// score returns the block of some keys' scores, with -∞ for those that are hidden.
func (b *queryBlock[T]) score(keys interval) []T {
	scores := b.scores[:keys.count*b.width]
	b.w.compute(b.pairing(scores, b.Keys, keys, b.turned, b.size))
	b.applyMask(scores, keys)
	return scores
}

// repeated returns memory filled with copies of a row.
func (b *queryBlock[T]) repeated(memory, row []T) []T {
	memory = memory[:patternRows*b.width]
	Fill(memory, row[:b.width])
	return memory
}

func attendForward[T float](ctx context.Context, a *Attention, out, largest, total *tensor.Tensor) error {
	z := a.sizes()
	blocks := z.blocks()
	count := z.examples * z.keyHeads * blocks
	if count == 0 {
		return nil
	}
	return inParts(ctx, out.DType(), count, z.cost(), func(w *workspace, _, start, stop int) {
		columns := z.valueSize * blockQueries
		b := newQueryBlock[T](w, a, columns, blockQueries, blockQueries)
		r := runningSoftmax[T]{b, carve(&b.memory, columns), carve(&b.memory, blockQueries), carve(&b.memory, blockQueries)}
		for i := start; i < stop && ctx.Err() == nil; i++ {
			// Early and late blocks take turns, since under a causal mask the late ones have more keys.
			block := i % blocks / 2
			if i%blocks%2 == 1 {
				block = blocks - 1 - block
			}
			b.begin(i/blocks, block)
			r.run(ctx)
			r.store(out, elements[T](largest), elements[T](total))
		}
	})
}

// A runningSoftmax holds what the keys so far give each query. Its sums are of exponentials less the largest score so far.
type runningSoftmax[T float] struct {
	*queryBlock[T]
	mixed, total, next []T
}

func (r runningSoftmax[T]) run(ctx context.Context) {
	mixed, total, next := r.mixed[:r.valueSize*r.width], r.total[:r.width], r.next[:r.width]
	maxima := r.maxima[:patternRows*r.width]
	clear(mixed)
	clear(total)
	Fill(maxima, []T{lowest[T]()}) // where -∞ would make NaN of the hidden scores
	for keys := range r.eachKeys {
		if ctx.Err() != nil {
			return
		}
		scores := r.score(keys)
		r.foldDown(larger, next, scores)
		r.apply(larger, next, maxima, next)
		if !slices.Equal(next, maxima[:r.width]) {
			shrink := r.spare[:r.width]
			r.apply(expBelow, shrink, maxima, next)
			r.apply(Mul, total, total, shrink)
			r.applyRepeated(Mul, mixed, r.repeated(r.pattern, shrink))
			r.repeated(maxima, next)
		}
		r.applyRepeated(expBelow, scores, maxima)
		r.foldDown(Add, next, scores)
		r.apply(Add, total, total, next)
		if r.Dropout > 0 {
			r.apply(Mul, scores, scores, r.survivors(r.spare, keys))
		}
		r.mix(mixed, r.Values, keys, scores, r.valueSize)
	}
}

func (r runningSoftmax[T]) store(out *tensor.Tensor, largest, total []T) {
	for i, place := range r.places[:r.count] {
		r.total[i] = max(r.total[i], 1) // which it is already, unless all keys are hidden
		largest[place], total[place] = r.maxima[i], r.total[i]
		if isNaN(r.total[i]) {
			largest[place] = r.total[i]
		}
	}
	r.applyRepeated(Div, r.mixed[:r.valueSize*r.width], r.repeated(r.pattern, r.total))
	r.scatterTurned(out, r.mixed, r.valueSize)
}
