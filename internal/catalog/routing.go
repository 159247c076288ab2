package catalog

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

// routingOps reach the rows of a table that the replicas divide among them, in order and as the attribute rows says. Each row
// travels between the replica that holds it and the one that names it, and no other.
func routingOps() []Op {
	return []Op{
		{
			Name: "LookUp", Collective: true, Routes: true, Operands: 2, FirstConstant: 1, Attrs: attrKinds{"rows": ir.Ints},
			Doc:    "Gather along axis 0 of the table that AllGather would make of a, of which replica i has rows[i] rows.",
			Shape:  single(func(_ Attrs, in []Type) (Type, error) { return gatheredShape(Attrs{"axis": 0}, in) }),
			Kernel: together(lookUp),
		},
		{
			Name: "SendRows", Collective: true, Routes: true, Operands: 2, FirstConstant: 1, Attrs: attrKinds{"rows": ir.Ints, "counts": ir.Ints},
			Doc: "AllGather of the int64 vector a and of its rows b, of which replica i has counts[i]. But replica i, which holds rows[i] " +
				"rows of a table, gets only those that a names among them, with -1 and zeros in place of the others.",
			Shape: sentRowsShapes, Kernel: together(sendRows),
		},
	}
}

func sentRowsShapes(attrs Attrs, in []Type) ([]Type, error) {
	counts := attrs.Ints("counts")
	if err := checkRowIndices(in[0]); err != nil {
		return nil, err
	}
	if in[1].Rank() == 0 || in[1].Shape()[0] != in[0].Shape()[0] || len(counts) == 0 || slices.Min(counts) < 0 {
		return nil, invalid.Argument("the op needs a row for each index and a count for each replica, not %v for %v and %v", in[1], in[0], counts)
	}
	total := startsOf(counts)[len(counts)]
	return []Type{replaceAxis(in[0], 0, total), replaceAxis(in[1], 0, total)}, nil
}

// startsOf returns where each of some parts begins, and then their total.
func startsOf(lengths []int) []int {
	starts := make([]int, len(lengths)+1)
	for i, length := range lengths {
		starts[i+1] = starts[i] + length
	}
	return starts
}

// A routing is the way of one replica's indices to those that hold their rows.
type routing struct {
	turn
	starts []int // of each replica's rows in the table, and then the table's length
	order  []int // the places of the indices that are in range, by their holders
	counts []int // of those, for each holder
}

func newRouting(t turn, indices []int64) (routing, error) {
	rows := t.attrs.Ints("rows")
	if len(rows) != t.comm.Size() || slices.Min(rows) < 0 {
		return routing{}, invalid.Argument("rows %v must give each of the %d replicas a part", rows, t.comm.Size())
	}
	r := routing{turn: t, starts: startsOf(rows), counts: make([]int, len(rows))}
	byHolder := make([][]int, len(rows))
	for place, index := range indices {
		if index >= 0 && index < int64(r.starts[len(rows)]) {
			after, _ := slices.BinarySearch(r.starts, int(index)+1)
			byHolder[after-1] = append(byHolder[after-1], place)
		}
	}
	for holder, places := range byHolder {
		r.order, r.counts[holder] = append(r.order, places...), len(places)
	}
	return r, nil
}

// announce sends each holder the indices of its rows, each with a tag below the limit. It returns those that this replica gets.
func (r routing) announce(ctx context.Context, indices []int64, limit int, tagOf func(place int) int) (tags, own []int, err error) {
	pairs := make([]int64, 0, 2*len(r.order))
	for _, place := range r.order {
		pairs = append(pairs, int64(tagOf(place)), indices[place])
	}
	pairs, err = collective.AllToAll(ctx, r.comm, nil, pairs, r.label, scaled(r.counts, 2))
	first, stop := int64(r.starts[r.comm.Rank()]), int64(r.starts[r.comm.Rank()+1])
	for pair := range slices.Chunk(pairs, 2) {
		if len(pair) < 2 || pair[0] < 0 || pair[0] >= int64(limit) || pair[1] < first || pair[1] >= stop {
			return nil, nil, errMisrouted
		}
		tags, own = append(tags, int(pair[0])), append(own, int(pair[1]))
	}
	return tags, own, err
}

// deliver sends so many of the given rows of src to each replica in turn. It puts those that it gets at the given places in dst.
func (r routing) deliver(ctx context.Context, dst *tensor.Tensor, places []int, src *tensor.Tensor, rows, counts []int) error {
	size := src.Shape()[1:].Len() * src.DType().Size()
	outgoing := make([]byte, len(rows)*size)
	kernel.GatherRows(outgoing, src.Bytes(), rows, size)
	incoming, err := collective.AllToAll(ctx, r.comm, nil, outgoing, r.label, scaled(counts, size))
	if err == nil && len(incoming) != len(places)*size {
		err = errMisrouted
	}
	for i := 0; err == nil && i < len(places); i++ {
		copy(dst.Bytes()[places[i]*size:][:size], incoming[i*size:])
	}
	return err
}

var errMisrouted = invalid.Argument("the replicas disagree on the rows of the table, or on which of them holds each")

func scaled(counts []int, factor int) collective.CallOption {
	lengths := make([]int, len(counts))
	for i, count := range counts {
		lengths[i] = count * factor
	}
	return collective.WithCounts(lengths)
}

func lookUp(ctx context.Context, t turn) error {
	part, rank, indices := t.in[0], t.comm.Rank(), make([]int64, t.in[1].Len())
	kernel.Convert(tensor.Int64, memory.Bytes(indices), t.in[1].DType(), t.in[1].Bytes())
	r, err := newRouting(t, indices)
	if err != nil {
		return err
	}
	length := r.starts[t.comm.Size()]
	if place := slices.IndexFunc(indices, func(index int64) bool { return index < 0 || index >= int64(length) }); place >= 0 {
		return kernel.AxisIndex.OutOfRange(indices[place], place, length)
	}
	if part.Shape()[0] != r.starts[rank+1]-r.starts[rank] {
		return errMisrouted
	}
	askers, rows, err := r.announce(ctx, indices, t.comm.Size(), func(int) int { return rank })
	if err != nil {
		return err
	}
	counts := make([]int, t.comm.Size())
	for i, asker := range askers {
		counts[asker]++
		rows[i] -= r.starts[rank]
	}
	return r.deliver(ctx, t.out[0], r.order, part, rows, counts)
}

func sendRows(ctx context.Context, t turn) error {
	indices, _ := tensor.View[int64](t.in[0]) // the shape rule has chosen the types
	gathered, _ := tensor.View[int64](t.out[0])
	counts, rank := t.attrs.Ints("counts"), t.comm.Rank()
	if len(counts) != t.comm.Size() || counts[rank] != len(indices) {
		return invalid.Argument("counts %v must give each of the %d replicas the number of its indices", counts, t.comm.Size())
	}
	r, err := newRouting(t, indices)
	if err != nil {
		return err
	}
	first := startsOf(counts)[rank]
	places, rows, err := r.announce(ctx, indices, len(gathered), func(place int) int { return first + place })
	if err != nil {
		return err
	}
	kernel.FillTensor(ctx, t.out[0], -1)
	kernel.FillTensor(ctx, t.out[1], 0)
	for i, place := range places {
		gathered[place] = int64(rows[i])
	}
	return r.deliver(ctx, t.out[1], places, t.in[1], r.order, r.counts)
}
