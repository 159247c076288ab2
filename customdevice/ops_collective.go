package customdevice

import (
	"context"
	"fmt"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/bridge"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// collectiveOps run on all replicas together.
func collectiveOps() []OpDef {
	return []OpDef{
		{
			Name: "AllReduce", Collective: true, Operands: Variadic, Attrs: attrKinds{"reduction": AttrString}, Types: allReducedTypes,
			Doc: "Each per-device operand combined over the replicas by sum, product, min, max or mean, and mirrored.",
			Kernel: together(func(ctx context.Context, t turn) error {
				return collective.AllReduceTensors(ctx, t.comm, t.out, t.in, reductionOf(t.attrs), t.label)
			}),
		},
		{
			Name: "Broadcast", Collective: true, Operands: 1, Attrs: attrKinds{"root": AttrInt}, Types: broadcastType,
			Doc: "The root replica's a, mirrored.",
			Kernel: moving(func(ctx context.Context, t turn, dst, src []byte) ([]byte, error) {
				if t.comm.Rank() == t.attrs.Int("root") {
					copy(dst, src)
				}
				return dst, collective.Broadcast(ctx, t.comm, dst, t.attrs.Int("root"), t.label)
			}),
		},
		{
			Name: "AllGather", Collective: true, Operands: 1, Types: allGatheredType,
			Doc: "Every replica's a, joined in order along axis 0, and mirrored. Scalars join into a vector.",
			Kernel: moving(func(ctx context.Context, t turn, dst, src []byte) ([]byte, error) {
				return collective.AllGather(ctx, t.comm, dst, src, t.label)
			}),
		},
		{
			Name: "OwnRows", Operands: 2, Attrs: attrKinds{"offsets": AttrInts}, Types: ownRowsType,
			Doc: "The part of a that AllGather would fill from this replica's b. It begins at the replica's entry of offsets, in elements.",
			Kernel: func(_ context.Context, site Site, attrs Attrs, in, out []*tensor.Tensor) error {
				copy(out[0].Bytes(), in[0].Bytes()[attrs.Ints("offsets")[site.Replica]*in[0].DType().Size():])
				return nil
			},
		},
	}
}

// A turn is one replica's part in a collective.
type turn struct {
	comm    *collective.Comm
	label   collective.CallOption // tells this op from the step's others
	attrs   Attrs
	in, out []*tensor.Tensor
}

func together(kernel func(context.Context, turn) error) Kernel {
	return func(ctx context.Context, site Site, attrs Attrs, in, out []*tensor.Tensor) error {
		comm, err := site.Comm()
		if err != nil {
			return err
		}
		label := fmt.Sprintf("call %d at %s", site.Index, site.Line) // workers of different releases compare this text
		if site.Signature != "" {
			label += ", for " + site.Signature
		}
		return kernel(ctx, turn{comm, collective.WithLabel(label), attrs, in, out})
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

var collectives = bridge.Collective.(interface {
	CheckReduction(collective.Reduction, tensor.DType) error
})

func reductionOf(attrs Attrs) collective.Reduction {
	for r := collective.Sum; r <= collective.Mean; r++ {
		if r.String() == attrs.Text("reduction") {
			return r
		}
	}
	return 0
}

func checkVaries(t Type) error {
	if t.Kind == Mirrored {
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
		if err := collectives.CheckReduction(reductionOf(attrs), t.DType); err != nil {
			return nil, err
		}
		results[i] = t.withKind(Mirrored)
	}
	return results, nil
}

func broadcastType(attrs Attrs, in []Type, replicas int) ([]Type, error) {
	if in[0].Ragged() {
		return nil, invalid.Argument("the replicas hold different shapes, %v; give them one shape first", in[0])
	}
	return []Type{in[0].withKind(Mirrored)}, checkRoot(attrs, replicas)
}

func allGatheredType(_ Attrs, in []Type, replicas int) ([]Type, error) {
	if err := checkVaries(in[0]); err != nil {
		return nil, err
	}
	if !in[0].Ragged() && len(in[0].Shape()) == 0 {
		return []Type{NewType(in[0].DType, tensor.Shape{replicas})}, nil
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
	return []Type{in[1].withDType(in[0].DType).withKind(PerDevice)}, nil
}
