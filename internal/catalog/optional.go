package catalog

import (
	"context"
	"fmt"
	"maps"
	"reflect"

	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// A device that was written before an op gained an attribute would ignore it, and be silently wrong. So each optional
// attribute makes a new revision of the op, with a name of its own: Conv2D, then Conv2D.2, and so on. A call goes to
// devices as the earliest revision that can express it. With the defaults, that is the very op that they have always
// had; otherwise one that does not know the name declines it, and fallback takes over.

// An Optional is an attribute that an op has gained. With its default, the op means what it did before.
type Optional struct {
	Name    string
	Default any
}

// revisions returns the op as it was before each of its optional attributes, and as it is.
func (op Op) revisions() []*Op {
	versions := make([]*Op, len(op.Optional)+1)
	for gained := range versions {
		r := op
		r.versions = versions
		if gained > 0 {
			r.Name, r.Func, r.Attrs = fmt.Sprintf("%s.%d", op.Name, gained+1), "", attrKinds{}
			maps.Copy(r.Attrs, op.Attrs)
			r.Loop = nil // which sees no attribute
		}
		for _, attr := range op.Optional[:gained] {
			r.Attrs[attr.Name] = ir.KindOf(attr.Default)
		}
		r.assume(op.Optional[gained:])
		versions[gained] = &r
	}
	return versions
}

// assume has the op's functions see the defaults of attributes that its calls do not have.
func (op *Op) assume(absent []Optional) {
	if len(absent) == 0 {
		return
	}
	op.defaults = Attrs{}
	for _, attr := range absent {
		op.defaults[attr.Name] = attr.Default
	}
	if latest := op.Kernel; latest != nil {
		op.Kernel = func(ctx context.Context, site ir.Site, attrs Attrs, in, out []*tensor.Tensor) error {
			return latest(ctx, site, op.complete(attrs), in, out)
		}
	}
	if latest := op.Product; latest != nil {
		op.Product = func(ctx context.Context, attrs Attrs, out, a, b *tensor.Tensor, epilogue kernel.Epilogue) error {
			return latest(ctx, op.complete(attrs), out, a, b, epilogue)
		}
	}
}

// complete returns a call's attributes with the defaults of the optional ones that it lacks.
func (op *Op) complete(attrs Attrs) Attrs {
	if op.defaults == nil {
		return attrs
	}
	all := maps.Clone(op.defaults)
	maps.Copy(all, attrs)
	return all
}

// Revise returns the name and the attributes under which a call goes to devices. It leaves attrs as they are.
func Revise(name string, attrs Attrs) (string, Attrs) {
	op := Of(name)
	if len(op.Optional) == 0 {
		return name, attrs
	}
	attrs = op.versions[0].complete(attrs)
	gained := len(op.Optional)
	for ; gained > 0; gained-- {
		last := op.Optional[gained-1]
		if !reflect.DeepEqual(attrs[last.Name], last.Default) {
			break
		}
		delete(attrs, last.Name)
	}
	return op.versions[gained].Name, attrs
}
