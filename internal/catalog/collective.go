package catalog

import (
	"context"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/tensor"
)

// collectiveOps run on all replicas together.
func collectiveOps() []Op {
	return []Op{
		{
			Name: "AllReduce", Collective: true, Operands: Variadic, Attrs: attrKinds{"reduction": ir.String}, Types: allReducedTypes,
			Doc: "Each per-device operand combined over the replicas by sum, product, min, max or mean, and mirrored.",
			Kernel: together(func(ctx context.Context, t turn) error {
				return collective.AllReduceTensors(ctx, t.comm, t.out, t.in, reductionOf(t.attrs), t.label)
			}),
			Alone: uniform, Gradient: allReduceGradient, InPlace: true, Combines: reductionOf,
		},
		{
			Name: "Broadcast", Collective: true, Operands: 1, Attrs: attrKinds{"root": ir.Int}, Types: broadcastType,
			Doc: "The root replica's a, mirrored.",
			Kernel: moving(func(ctx context.Context, t turn, dst, src []byte) ([]byte, error) {
				if t.comm.Rank() == t.attrs.Int("root") {
					copy(dst, src)
				}
				return dst, collective.Broadcast(ctx, t.comm, dst, t.attrs.Int("root"), t.label)
			}),
			Alone:    uniform,
			Gradient: byOperand(func(b builder, c Backward, g Value) Value { return b.masked(b.isReplica(c.Attrs.Int("root")), g) }),
		},
		{
			Name: "AllGather", Collective: true, Gathers: true, Operands: 1, Types: allGatheredType,
			Doc: "Every replica's a, joined in order along axis 0, and mirrored. Scalars join into a vector.",
			Kernel: moving(func(ctx context.Context, t turn, dst, src []byte) ([]byte, error) {
				return collective.AllGather(ctx, t.comm, dst, src, t.label)
			}),
			Gradient: byOperand(func(b builder, c Backward, g Value) Value {
				part := c.Operands[0]
				return b.with("OwnRows", Attrs{"offsets": part.Offsets(c.Devices.Replicas(part))}, g, part)
			}),
		},
		{
			Name: "OwnRows", Operands: 2, FirstLike: 2, Attrs: attrKinds{"offsets": ir.Ints}, Effect: ByReplica,
			Doc:   "The part of a that AllGather would fill from this replica's b. It begins at the replica's entry of offsets, in elements.",
			Types: ownRowsType, Alone: ownRowsAlone,
			Kernel: func(_ context.Context, site ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
				copy(out[0].Bytes(), in[0].Bytes()[attrs.Ints("offsets")[site.Replica]*in[0].DType().Size():])
				return nil
			},
			Gradient: byOperand(func(b builder, c Backward, g Value) Value {
				return b.op("ReshapeLike", b.op("AllGather", g), c.Operands[0])
			}),
		},
	}
}

// IsViewAt reports whether each result holds the very elements of the operand in its place, although the op is no view.
// That is so for most collectives over one replica.
func (op *Op) IsViewAt(site ir.Site) bool { return op.Collective && !op.Routes && site.Alone() }

// A turn is one replica's part in a collective.
type turn struct {
	comm    *collective.Comm
	label   collective.CallOption // tells this op from the step's others
	attrs   Attrs
	in, out []*tensor.Tensor
}

func together(kernel func(context.Context, turn) error) Kernel {
	return func(ctx context.Context, site ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
		comm, err := site.Comm()
		if err != nil {
			return err
		}
		if err := site.VoteHost(ctx); err != nil {
			return err
		}
		return kernel(ctx, turn{comm, collective.WithLabel(site.Label()), attrs, in, out})
	}
}

// moving adapts a collective that only moves bytes, and returns those that it delivered.
func moving(move func(ctx context.Context, t turn, dst, src []byte) ([]byte, error)) Kernel {
	return together(func(ctx context.Context, t turn) error {
		delivered, err := move(ctx, t, t.out[0].Bytes(), t.in[0].Bytes())
		if due := len(t.out[0].Bytes()); err == nil && len(delivered) != due {
			return tensor.Errorf(tensor.Internal, "the replicas sent %d bytes where %d were due", len(delivered), due)
		}
		return err
	})
}

func reductionOf(attrs Attrs) collective.Reduction {
	for r := collective.Sum; r <= collective.Mean; r++ {
		if r.String() == attrs.Text("reduction") {
			return r
		}
	}
	return 0
}

func checkVaries(t Type) error {
	if t.Kind == ir.Mirrored {
		return invalid.Argument("the value is mirrored, so every replica would contribute the same copy; if that is meant, pass parallel.Vary of it")
	}
	return nil
}

func allReducedTypes(attrs Attrs, in []Type, _ int) ([]Type, error) {
	results := make([]Type, len(in))
	for i, t := range in {
		if err := checkVaries(t); err != nil {
			return nil, err
		}
		if t.Ragged() {
			return nil, invalid.Argument("the replicas hold different shapes, %v; sum each replica's part first, or use parallel.Sum or parallel.Mean", t)
		}
		if err := ccl.Reduction(reductionOf(attrs)).Check(t.DType); err != nil {
			return nil, err
		}
		results[i] = t.WithKind(ir.Mirrored)
	}
	return results, nil
}

func broadcastType(attrs Attrs, in []Type, replicas int) ([]Type, error) {
	if in[0].Ragged() {
		return nil, invalid.Argument("the replicas hold different shapes, %v; give them one shape first", in[0])
	}
	return []Type{in[0].WithKind(ir.Mirrored)}, checkRoot(attrs, replicas)
}

func allGatheredType(_ Attrs, in []Type, replicas int) ([]Type, error) {
	if err := checkVaries(in[0]); err != nil {
		return nil, err
	}
	if !in[0].Ragged() && in[0].Rank() == 0 {
		return []Type{ir.NewType(in[0].DType, tensor.Shape{replicas})}, nil
	}
	parts := make([]Type, replicas)
	for replica := range parts {
		parts[replica] = in[0].Part(replica, replica+1)
	}
	return single(concatenatedShape)(Attrs{"axis": 0}, parts)
}

func ownRowsType(attrs Attrs, in []Type, replicas int) ([]Type, error) {
	offsets := attrs.Ints("offsets")
	if len(offsets) != replicas {
		return nil, invalid.Argument("offsets %v must give each of the %d replicas a position", offsets, replicas)
	}
	for replica, offset := range offsets {
		if offset < 0 || offset > in[0].ShapeOn(replica).Len()-in[1].ShapeOn(replica).Len() {
			return nil, invalid.Argument("on replica %d, shape %v at offset %d does not lie within %v", replica, in[1].ShapeOn(replica), offset, in[0])
		}
	}
	return []Type{in[1].WithDType(in[0].DType).WithKind(ir.PerDevice)}, nil
}

func ownRowsAlone(attrs Attrs, site ir.Site) (Attrs, ir.Site, error) {
	offsets := attrs.Ints("offsets")
	if len(offsets) != site.Replicas {
		return nil, site, invalid.Argument("there are %d offsets for %d replicas", len(offsets), site.Replicas)
	}
	return Attrs{"offsets": offsets[site.Replica:][:1]}, ir.Site{Replicas: 1}, nil
}

func (b builder) isReplica(replica int) Value {
	return b.op("Equal", b.op("DeviceIndex"), b.fill(tensor.Int32, nil, float64(replica)))
}

func (b builder) allReduce(reduction string, x Value) Value {
	return b.with("AllReduce", Attrs{"reduction": reduction}, x)
}

func allReduceGradient(b builder, c Backward) []Value {
	gradients := make([]Value, len(c.Operands))
	for i, wanted := range c.Wanted {
		if wanted {
			gradients[i] = b.throughReduction(c, i, c.Gradients[i])
		}
	}
	return gradients
}

// throughReduction gives an operand's gradient from that of the whole, mirrored result of its reduction.
func (b builder) throughReduction(c Backward, operand int, g Value) Value {
	x, reduction := c.Operands[operand], c.Attrs.Text("reduction")
	switch reduction {
	case "mean":
		return b.op("Div", g, b.scalar(g, float64(c.Devices.Replicas(x))))
	case "min", "max":
		wins := b.op("Equal", x, b.allReduce(reduction, x))
		return b.masked(wins, b.op("Div", g, b.allReduce("sum", b.cast(wins, x.DType))))
	case "product":
		// The product of the others, without dividing by a zero.
		isZero := b.op("Equal", x, b.scalar(x, 0))
		zero := b.cast(isZero, x.DType)
		nonzero := b.op("Where", isZero, b.scalar(x, 1), x)
		others := b.op("Div", b.allReduce(reduction, nonzero), nonzero)
		return b.masked(b.op("Equal", b.allReduce("sum", zero), zero), b.op("Mul", g, others))
	}
	return g
}
