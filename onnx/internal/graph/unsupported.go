package graph

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/onnx/internal/file"
	"github.com/lockstep/lockstep/onnx/internal/pb"
	"github.com/lockstep/lockstep/tensor"
)

// unsupported collects what a model needs and we lack, each with the first place that needs it.
type unsupported map[string]string

func (u unsupported) add(what, where string) {
	if _, seen := u[what]; !seen {
		u[what] = where
	}
}

func (u unsupported) checkElements(number int64, where string) {
	if _, known := file.DType(number); !known {
		u.add(file.DescribeType(number), where)
	}
}

func (u unsupported) checkType(info *pb.ValueInfo) {
	t, where := info.GetType(), fmt.Sprintf("value %.200q", info.GetName())
	switch {
	case t == nil:
	case t.Sequence != nil:
		u.add("sequences", where)
	case t.Optional != nil:
		u.add("optionals", where)
	case t.Map != nil:
		u.add("maps", where)
	case t.SparseTensor != nil:
		u.add("sparse tensors", where)
	case t.GetTensor().GetElementType() != 0:
		u.checkElements(int64(t.GetTensor().GetElementType()), where)
	}
}

func (u unsupported) err() error {
	if len(u) == 0 {
		return nil
	}
	var list []string
	for _, what := range slices.Sorted(maps.Keys(u)) {
		if u[what] != "" {
			what += " (" + u[what] + ")"
		}
		list = append(list, what)
	}
	return tensor.Errorf(tensor.Unimplemented, "it needs what lockstep does not support: %s; export the model without that, or supply an operator with onnx.WithOperator",
		strings.Join(list, ", "))
}
