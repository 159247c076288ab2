package kernels

import (
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// An attending runs the kernels of attention.c.
type attending struct {
	*Launcher
	dtype   tensor.DType
	heads   int // of keys, in all examples
	queries int // for each of those
	own     int // queries or keys for each thread; a block of float64 weights must fit local memory too
	columns int // elements of a vector for each thread
	shared  arguments
}

// attend finds the keys that each block of queries sees. There must be queries.
func (l *Launcher) attend(c call) attending {
	q, k, v, mask, seeds := c.in[0], c.in[1], c.in[2], c.in[3], c.in[4]
	examples, queries, heads, keys, keyHeads := q.Shape[0], q.Shape[1], q.Shape[2], k.Shape[1], k.Shape[2]
	a := attending{Launcher: l, dtype: q.DType, heads: examples * keyHeads, queries: queries * heads / keyHeads, own: 4, columns: 4}
	switch {
	case q.DType == tensor.Float64:
		a.own = 2
	case max(widthOf(q), widthOf(v)) > 4*span:
		a.columns = 8
	}
	dropout := c.attrs.Float("dropout")
	a.shared = arguments{
		"q": q, "k": k, "v": v, "queries": queries, "keys": keys, "heads": heads, "key_heads": keyHeads,
		"size": widthOf(q), "value_size": widthOf(v), "scale": c.attrs.Float("scale"), "causal": c.attrs.Bool("causal"),
		"mask": mask, "mask_adds": mask.DType != tensor.Bool, "mask_strides": stretched(mask.Shape, tensor.Shape{examples, heads, queries, keys}),
		"drops": dropout > 0, "seeds": seeds, "seed_strides": stretched(seeds.Shape, q.Shape[:3]),
		"threshold": int64(kernel.DropoutThreshold(dropout)), "survivor": kernel.DropoutFactor(dropout),
		"visible": l.scratch(tensor.Int64, a.heads, a.blocks(), 2),
	}
	visible := a.variant("visible_keys", kernel.BlockKeys)
	visible.threads = kernel.BlockQueries
	l.launch(a.heads*a.blocks(), visible, a.shared)
	return a
}

func (a attending) blocks() int { return ceilDiv(a.queries, kernel.BlockQueries) }

// variant returns that of a kernel whose groups meet so many keys or queries at a time.
func (a attending) variant(name string, others int) variant {
	return variant{kernel: name, dtype: a.dtype, defines: define("OWN", a.own) + define("OTHER", others/span) + define("COLUMNS", a.columns)}
}

// groups returns how many cover so many vectors of each head.
func (a attending) groups(vectors, size int) int {
	return a.heads * ceilDiv(vectors, span*a.own) * ceilDiv(size, span*a.columns)
}

func attention(l *Launcher, c call) {
	if out := c.out[0]; out.Len() > 0 {
		a := l.attend(c)
		l.launch(a.groups(a.queries, widthOf(out)), a.variant("attend", kernel.BlockKeys), a.shared,
			arguments{"out": out, "largest_out": c.out[1], "total_out": c.out[2]})
	}
}

func attentionGradient(l *Launcher, c call) {
	ofQueries, ofKeys, ofValues := c.out[0], c.out[1], c.out[2]
	if ofQueries.Len() == 0 || ofKeys.Len() == 0 {
		l.clear(c.out...)
		return
	}
	a := l.attend(c)
	given := arguments{"outer": c.in[5], "largest": c.in[6], "totals": c.in[7], "baseline": c.in[8]}
	l.launch(a.groups(a.queries, widthOf(ofQueries)), a.variant("queries_gradient", kernel.BlockKeys), a.shared, given, arguments{"out": ofQueries})

	shares, keySums, valueSums := kernel.AttentionShares(a.blocks()), ofKeys, ofValues
	if shares > 1 {
		keySums, valueSums = l.scratch(a.dtype, shares, ofKeys.Len()), l.scratch(a.dtype, shares, ofValues.Len())
	}
	groups := shares * a.groups(ofKeys.Shape[1], max(widthOf(ofKeys), widthOf(ofValues)))
	v := a.variant("keys_gradient", kernel.BlockQueries)
	v.paired = true
	l.launch(groups, v, a.shared, given, arguments{"of_keys": keySums, "of_values": valueSums, "examples": ofKeys.Shape[0], "shares": shares})
	l.addShares(ofKeys, keySums, shares)
	l.addShares(ofValues, valueSums, shares)
}

// addShares sets out to the sum of so many rows, which it spoils. It takes the steps of foldRows in kernel/rows.go.
func (l *Launcher) addShares(out, rows Array, count int) {
	width := out.Len()
	for ; count > 1; count /= 2 {
		half := rows.as(count / 2 * width)
		l.apply(kernel.Add, half, half, rows.from(half.Len()).as(half.Len()))
		if count%2 == 1 {
			l.apply(kernel.Add, rows.as(width), rows.as(width), rows.from(2*half.Len()).as(width))
		}
	}
	l.Assign(out, rows)
}
