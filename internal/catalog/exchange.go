package catalog

import (
	"cmp"
	"context"
	"slices"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/shard"
	"github.com/lockstep/lockstep/tensor"
)

// exchangeOps are the collectives that leave each replica with something different.
func exchangeOps() []Op {
	return []Op{
		{
			Name: "Reduce", Collective: true, Operands: 1, Attrs: attrKinds{"reduction": ir.String, "root": ir.Int}, Types: reducedType,
			Doc: "The result of AllReduce on the root replica, and zeros on the others.",
			Kernel: together(func(ctx context.Context, t turn) error {
				clear(t.out[0].Bytes())
				return typedReductions[t.in[0].DType()](ctx, t, false)
			}),
			Alone: uniform,
			Gradient: byOperand(func(b builder, c Backward, g Value) Value {
				return b.throughReduction(c, 0, b.with("Broadcast", Attrs{"root": c.Attrs.Int("root")}, g))
			}),
		},
		{
			Name: "ReduceScatter", Collective: true, Operands: 1, Attrs: attrKinds{"reduction": ir.String}, Types: reduceScatteredType,
			Optional: []Optional{{"block", 1}}, Scatters: true,
			Doc:      "The rows of the result of AllReduce, split among the replicas as Shard splits them. With block, so many rows stay together.",
			Kernel:   together(func(ctx context.Context, t turn) error { return typedReductions[t.in[0].DType()](ctx, t, true) }),
			Alone:    uniform,
			Gradient: byOperand(func(b builder, c Backward, g Value) Value { return b.throughReduction(c, 0, b.op("AllGather", g)) }),
		},
		{
			Name: "OwnBlocks", Operands: 1, FirstConstant: 1, Attrs: attrKinds{"block": ir.Int}, Effect: ByReplica,
			Doc:   "The rows of a that ReduceScatter would give this replica.",
			Types: ownBlocksType, Alone: uniform,
			Kernel: func(_ context.Context, site ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				copy(out[0].Bytes(), in[0].Bytes()[OwnBlocksOffset(site, attrs, in[0].Shape())*in[0].DType().Size():])
				return nil
			},
		},
		{
			Name: "GatherToRoot", Collective: true, Operands: 1, Attrs: attrKinds{"root": ir.Int}, Types: gatheredToRootType,
			Doc: "The result of AllGather on the root replica, and no rows on the others.",
			Kernel: moving(func(ctx context.Context, t turn, dst, src []byte) ([]byte, error) {
				return collective.Gather(ctx, t.comm, dst, src, t.attrs.Int("root"), t.label)
			}),
			Gradient: byOperand(scatteredBack),
		},
		{
			Name: "ScatterFromRoot", Collective: true, Operands: 1, Attrs: attrKinds{"root": ir.Int, "rows": ir.Ints}, Types: scatteredFromRootType,
			Doc: "The root replica's a, split in order so that replica i gets rows[i] rows. The others' a has its shape, or no rows.",
			Kernel: moving(func(ctx context.Context, t turn, dst, src []byte) ([]byte, error) {
				return collective.Scatter(ctx, t.comm, dst, src, t.attrs.Int("root"), t.label, t.counts(t.attrs.Ints("rows"), t.in[0].DType().Size()))
			}),
			Gradient: byOperand(gatheredBack),
		},
		{
			Name: "AllToAll", Collective: true, Operands: 1, Attrs: attrKinds{"rows": ir.Ints}, Types: allToAllType,
			Doc: "Of n replicas, replica i splits a in order and sends rows[i*n+j] rows to replica j, which joins what it gets in order.",
			Kernel: moving(func(ctx context.Context, t turn, dst, src []byte) ([]byte, error) {
				own := t.attrs.Ints("rows")[t.comm.Rank()*t.comm.Size():][:t.comm.Size()]
				return collective.AllToAll(ctx, t.comm, dst, src, t.label, t.counts(own, t.in[0].DType().Size()))
			}),
			Gradient: byOperand(sentBack),
		},
		{
			Name: "Permute", Collective: true, Operands: 1, Attrs: attrKinds{"destinations": ir.Ints}, Types: permutedType,
			Doc: "Replica i's a, on replica destinations[i].",
			Kernel: moving(func(ctx context.Context, t turn, dst, src []byte) ([]byte, error) {
				return collective.Permute(ctx, t.comm, dst, src, t.attrs.Ints("destinations"), t.label)
			}),
			Gradient: byOperand(func(b builder, c Backward, g Value) Value {
				return b.with("Permute", Attrs{"destinations": inverted(c.Attrs.Ints("destinations"))}, g)
			}),
		},
		{
			Name: "Barrier", Collective: true, Effect: Impure, Doc: "Holds each replica until all have come to it. It has no result.",
			Shape:  noResults,
			Kernel: together(func(ctx context.Context, t turn) error { return collective.Barrier(ctx, t.comm, t.label) }),
		},
	}
}

var typedReductions = [...]func(ctx context.Context, t turn, scatter bool) error{
	tensor.Int8: reduceAs[int8], tensor.Int16: reduceAs[int16], tensor.Int32: reduceAs[int32], tensor.Int64: reduceAs[int64],
	tensor.Uint8: reduceAs[uint8], tensor.Uint16: reduceAs[uint16], tensor.Uint32: reduceAs[uint32], tensor.Uint64: reduceAs[uint64],
	tensor.Float16: reduceAs[tensor.F16], tensor.BFloat16: reduceAs[tensor.BF16], tensor.Float32: reduceAs[float32], tensor.Float64: reduceAs[float64],
}

func reduceAs[T tensor.Element](ctx context.Context, t turn, scatter bool) error {
	src, _ := tensor.View[T](t.in[0]) // typedReductions pairs each type with its T
	dst, err := tensor.View[T](t.out[0])
	switch {
	case err != nil:
		return err
	case !scatter:
		return collective.Reduce(ctx, t.comm, dst, src, reductionOf(t.attrs), t.attrs.Int("root"), t.label)
	}
	rows := shard.InBlocks(t.in[0].Shape()[0], t.attrs.Int("block"), t.comm.Size())
	_, err = collective.ReduceScatter(ctx, t.comm, dst, src, reductionOf(t.attrs), t.label, t.counts(rows, 1))
	return err
}

// counts turns numbers of the operand's rows into lengths, with each element as the given number of units.
func (t turn) counts(rows []int, units int) collective.CallOption {
	return scaled(rows, t.in[0].Shape()[1:].Len()*units)
}

// withRows returns a per-device type whose shape is like's, but with the given number of rows on each replica.
func withRows(like Type, rows []int) []Type {
	shapes := make([]tensor.Shape, len(rows))
	for replica, n := range rows {
		shapes[replica] = slices.Concat([]int{n}, like.Shape()[1:])
	}
	return []Type{ir.PerDeviceType(like.DType, shapes)}
}

// OwnBlocksOffset returns the element of its operand at which a replica's result of OwnBlocks begins.
func OwnBlocksOffset(site ir.Site, attrs Attrs, whole tensor.Shape) int {
	return shard.StartInBlocks(whole[0], attrs.Int("block"), max(site.Replicas, 1), site.Replica) * whole[1:].Len()
}

var errNoRows = invalid.Argument("a scalar has no rows to split; give it an axis with ops.ExpandDims")

func checkRoot(attrs Attrs, replicas int) error {
	if root := attrs.Int("root"); root < 0 || root >= replicas {
		return invalid.Argument("root %d is not a replica; they run from 0 to %d", root, replicas-1)
	}
	return nil
}

func checkSplit(rows []int, shape tensor.Shape) error {
	total := 0
	for _, n := range rows {
		total += n
	}
	if total != shape[0] || slices.Min(rows) < 0 || slices.Max(rows) > total {
		return invalid.Argument("parts of %v rows do not add up to shape %v", rows, shape)
	}
	return nil
}

// checkRowsAlike wants every replica to have rows, of one shape.
func checkRowsAlike(t Type, replicas int) error {
	if t.Rank() == 0 {
		return errNoRows
	}
	_, err := allGatheredType(nil, []Type{t.WithKind(ir.PerDevice)}, replicas)
	return err
}

func reducedType(attrs Attrs, in []Type, replicas int) ([]Type, error) {
	if _, err := allReducedTypes(attrs, in, replicas); err != nil {
		return nil, err
	}
	return []Type{in[0]}, checkRoot(attrs, replicas)
}

func reduceScatteredType(attrs Attrs, in []Type, replicas int) ([]Type, error) {
	if _, err := allReducedTypes(attrs, in, replicas); err != nil {
		return nil, err
	}
	return ownBlocksType(attrs, in, replicas)
}

func ownBlocksType(attrs Attrs, in []Type, replicas int) ([]Type, error) {
	if in[0].Rank() == 0 {
		return nil, errNoRows
	}
	if in[0].Ragged() {
		return nil, invalid.Argument("the replicas hold different shapes, %v; give them one shape first", in[0])
	}
	if attrs.Int("block") < 1 {
		return nil, invalid.Argument("a block has %d rows; it needs 1 or more", attrs.Int("block"))
	}
	return withRows(in[0], shard.InBlocks(in[0].Shape()[0], attrs.Int("block"), replicas)), nil
}

func gatheredToRootType(attrs Attrs, in []Type, replicas int) ([]Type, error) {
	whole, err := allGatheredType(attrs, in, replicas)
	if err == nil {
		err = checkRoot(attrs, replicas)
	}
	if err != nil {
		return nil, err
	}
	rows := make([]int, replicas)
	rows[attrs.Int("root")] = whole[0].Shape()[0]
	return withRows(whole[0], rows), nil
}

func scatteredFromRootType(attrs Attrs, in []Type, replicas int) ([]Type, error) {
	if err := cmp.Or(checkRoot(attrs, replicas), checkRowsAlike(in[0], replicas)); err != nil {
		return nil, err
	}
	rows, whole := attrs.Ints("rows"), in[0].ShapeOn(attrs.Int("root"))
	if in[0].Ragged() && in[0].Len(replicas) != whole.Len() {
		return nil, invalid.Argument("the replicas hold %v; all must have the root's shape, or none but the root any rows", in[0])
	}
	if len(rows) != replicas {
		return nil, invalid.Argument("rows %v must give each of the %d replicas a part", rows, replicas)
	}
	return withRows(in[0], rows), checkSplit(rows, whole)
}

func allToAllType(attrs Attrs, in []Type, replicas int) ([]Type, error) {
	if err := checkRowsAlike(in[0], replicas); err != nil {
		return nil, err
	}
	sent, received := attrs.Ints("rows"), make([]int, replicas)
	if len(sent) != replicas*replicas {
		return nil, invalid.Argument("rows must have an entry for each of the %d pairs of replicas", replicas*replicas)
	}
	for from := range replicas {
		parts := sent[from*replicas:][:replicas]
		if err := checkSplit(parts, in[0].ShapeOn(from)); err != nil {
			return nil, err
		}
		for to, n := range parts {
			received[to] += n
		}
	}
	return withRows(in[0], received), nil
}

func permutedType(attrs Attrs, in []Type, replicas int) ([]Type, error) {
	destinations := attrs.Ints("destinations")
	if !slices.Equal(slices.Sorted(slices.Values(destinations)), collective.Shift(replicas, 0)) {
		return nil, invalid.Argument("destinations %v must name each of the %d replicas once", destinations, replicas)
	}
	shapes := make([]tensor.Shape, replicas)
	for from, to := range destinations {
		shapes[to] = in[0].ShapeOn(from)
	}
	return []Type{ir.PerDeviceType(in[0].DType, shapes)}, nil
}

func scatteredBack(b builder, c Backward, g Value) Value {
	x := c.Operands[0]
	rows := make([]int, c.Devices.Replicas(x))
	for replica := range rows {
		shape := x.ShapeOn(replica)
		rows[replica] = shape[:min(1, len(shape))].Len() // gathering counts a scalar as one row
	}
	return b.op("ReshapeLike", b.with("ScatterFromRoot", Attrs{"root": c.Attrs.Int("root"), "rows": rows}, g), x)
}

func gatheredBack(b builder, c Backward, g Value) Value {
	root := c.Attrs.Int("root")
	if c.Operands[0].Ragged() {
		return b.with("GatherToRoot", Attrs{"root": root}, g)
	}
	return b.masked(b.isReplica(root), b.op("AllGather", g))
}

func sentBack(b builder, c Backward, g Value) Value {
	sent, n := c.Attrs.Ints("rows"), c.Devices.Replicas(g)
	returned := make([]int, len(sent))
	for i, rows := range sent {
		returned[i%n*n+i/n] = rows
	}
	return b.with("AllToAll", Attrs{"rows": returned}, g)
}
