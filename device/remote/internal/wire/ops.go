package wire

import "github.com/lockstep/lockstep/customdevice"

// The ops that a worker runs itself, on the values that its clients share.
const (
	OpPublish   = "remote.Publish"
	OpPublished = "remote.Published"
)

func init() {
	name := map[string]customdevice.AttrKind{"name": customdevice.AttrString}
	typed := map[string]customdevice.AttrKind{"name": customdevice.AttrString, "dtype": customdevice.AttrDType, "shape": customdevice.AttrInts}
	// Registering fails only if a name is taken, and using the ops then says that they differ.
	_ = customdevice.Register(customdevice.OpDef{
		Name: OpPublish, Doc: "Keeps a on the worker under the name, for any client. It has no result.", Operands: 1, Attrs: name,
		Shape: func(customdevice.Attrs, []customdevice.Type) ([]customdevice.Type, error) { return nil, nil },
	})
	_ = customdevice.Register(customdevice.OpDef{
		Name: OpPublished, Doc: "What the worker keeps under the name, which has the given type.", Attrs: typed,
		Shape: func(attrs customdevice.Attrs, _ []customdevice.Type) ([]customdevice.Type, error) {
			return []customdevice.Type{customdevice.NewType(attrs.DType("dtype"), attrs.Ints("shape"))}, nil
		},
	})
}
