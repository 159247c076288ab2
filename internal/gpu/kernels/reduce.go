package kernels

import (
	"math"

	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/gpu/backend"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// nodeLevels is how many levels of a reduction's tree one launch takes.
const nodeLevels = 5

// A fold is how a reduction combines two terms: its number in common.h, and the term that changes no other.
type fold struct {
	number   int
	identity float64
}

var folds = map[kernel.Op]fold{
	kernel.Add: {0, math.Copysign(0, -1)}, kernel.Mul: {1, 1}, kernel.Maximum: {2, math.Inf(-1)}, kernel.Minimum: {3, math.Inf(1)},
}

func reduction(l *Launcher, c call) {
	reduced, _ := catalog.ReducedAxes(c.attrs, c.in[0].Shape) // the shape rule has accepted them
	l.reduce(*c.record.Folds, c.out[0], c.in[0], reduced)
}

func sumLike(l *Launcher, c call) {
	l.reduce(kernel.Add, c.out[0], c.in[0], catalog.StretchedAxes(c.out[0].Shape, c.in[0].Shape))
}

func (l *Launcher) reduce(op kernel.Op, out, x Array, reduced []bool) {
	if x.Len() == 0 {
		l.Fill(out, folds[op].identity+0) // the sum of nothing is +0
		return
	}
	passes := kernel.ReductionPasses(x.Shape, reduced)
	for i, pass := range passes {
		result := out
		if i < len(passes)-1 {
			result = l.scratch(x.DType, pass.Outer, pass.Inner)
		}
		l.reducePass(folds[op], result, x, pass)
		x = result
	}
	l.Assign(out, x)
}

func (l *Launcher) reducePass(f fold, out, x Array, p kernel.Pass) {
	block := p.Length * p.Inner
	width := min(max(kernel.LaneCount/p.Inner, 1)*p.Inner, block)
	given := arguments{"op": f.number, "x": x, "outer": p.Outer, "block": block, "width": width, "inner": p.Inner, "rows": block / width}
	if width == p.Inner {
		l.reduceRows(f, out.as(p.Outer, width), block/width, given)
		return
	}
	lanes := arguments{"out": out, "wide": x, "wide_block": block}
	if block/width > kernel.SequentialRows {
		wide := l.scratch(x.DType, p.Outer, width)
		l.reduceRows(f, wide, block/width, given)
		lanes["wide"], lanes["wide_block"], lanes["rows"] = wide, width, 1
	}
	l.launch(ceilDiv(p.Outer, kernel.LaneCount/width), variant{kernel: "reduce_lanes", dtype: x.DType}, lanes, given)
}

// reduceRows folds so many rows for each element of out.
func (l *Launcher) reduceRows(f fold, out Array, rows int, given arguments) {
	depth := 0
	for ; rows > kernel.SequentialRows; rows -= rows / 2 {
		depth++
	}
	level := func() Array {
		if depth == 0 {
			return out
		}
		return l.scratch(out.DType, 1<<depth, out.Len())
	}
	nodes := level()
	l.each(nodes.Len(), variant{kernel: "reduce_rows", dtype: out.DType},
		arguments{"out": nodes, "depth": depth, "identity": bitsOf(out.DType, f.identity)}, given)
	for depth > 0 {
		below, levels := nodes, min(depth, nodeLevels)
		depth -= levels
		nodes = level()
		l.each(nodes.Len(), variant{kernel: "reduce_nodes", dtype: out.DType},
			arguments{"out": nodes, "x": below, "op": f.number, "length": nodes.Len(), "width": out.Len(), "levels": levels})
	}
}

func cumulativeSum(l *Launcher, c call) {
	x := c.in[0]
	outer, length, inner := split(x.Shape, c.attrs.Int("axis"))
	v := variant{kernel: "cumulative_sum", dtype: wrapping(x.DType), defines: "#define Sum ulong\n"}
	if x.DType.IsFloat() {
		v.defines = "#define Sum double\n"
	}
	l.each(outer*inner, v, arguments{
		"out": c.out[0], "x": x, "lines": outer * inner, "length": length, "inner": inner, "reverse": c.attrs.Bool("reverse"),
	})
}

func argMax(l *Launcher, c call) {
	const leastEach = 8 // elements for a thread
	x := c.in[0]
	outer, length, inner := split(x.Shape, c.attrs.Int("axis"))
	team := 1
	for inner == 1 && team < backend.MaxThreads && team*leastEach < length {
		team *= 2
	}
	l.each(outer*inner*team, variant{kernel: "first_largest"}, arguments{
		"out": c.out[0], "x": x, "dtype": x.DType, "lines": outer * inner, "length": length, "inner": inner, "team": team,
	})
}

func argSort(l *Launcher, c call) {
	out, x := c.out[0], c.in[0]
	if out.Len() == 0 {
		return
	}
	outer, length, inner := split(x.Shape, c.attrs.Int("axis"))
	keys := l.scratch(tensor.Uint64, outer, inner, length)
	l.each(x.Len(), variant{kernel: "sort_keys"}, arguments{
		"keys": keys, "x": x, "dtype": x.DType, "count": x.Len(), "length": length, "inner": inner, "descending": c.attrs.Bool("descending"),
	})
	_, positions := l.sort(keys)
	from := layoutOf(positions).Slice(2, 0, out.Len()/outer/inner).Transpose([]int{0, 2, 1})
	l.Copy(out, kernel.Dense(from.Shape), positions, from)
}

// sort returns the keys in order along their last axis, and where each was. Equal ones keep their order. It spoils the keys.
func (l *Launcher) sort(keys Array) (sorted, positions Array) {
	const firstRun = 64
	length := keys.Shape[len(keys.Shape)-1]
	sizes := arguments{"count": keys.Len(), "length": length}
	sorted, positions = l.scratch(tensor.Uint64, keys.Shape...), l.scratch(tensor.Int64, keys.Shape...)
	l.each(keys.Len(), variant{kernel: "sort_runs"}, sizes, arguments{"sorted": sorted, "positions": positions, "keys": keys, "run": firstRun})
	spare := l.scratch(tensor.Int64, keys.Shape...)
	for run := firstRun; run < length; run *= 2 {
		keys, sorted, spare, positions = sorted, keys, positions, spare
		l.each(keys.Len(), variant{kernel: "merge_runs"}, sizes,
			arguments{"merged": sorted, "merged_positions": positions, "keys": keys, "positions": spare, "run": run})
	}
	return sorted, positions
}
