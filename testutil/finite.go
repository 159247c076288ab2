package testutil

import (
	"context"
	"math"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/tensor"
)

// StopAtNonFinite wraps d to fail, as OutOfRange, the first upload that holds a NaN or an infinity, or the first op
// that produces one. The error names the op, the line, the element and the operands.
//
// Infinities that a program asks for pass, and so do the ops that only hand them on: those of ops.Fill, as in an
// attention mask, a scalar constant, and the largest or smallest of no elements. Every result is read back, so steps are slow.
func StopAtNonFinite(d customdevice.Device) customdevice.Device {
	return instrument(d, func(ctx context.Context, call customdevice.Call, next customdevice.Next) ([]customdevice.Buffer, error) {
		if call.Method == customdevice.MethodUpload || call.Op.Name == customdevice.OpShard || call.Op.Name == customdevice.OpPack {
			if err := checkHostOperands(call.Operands); err != nil {
				return nil, err
			}
		}
		if !computes(call) {
			return next(ctx, call)
		}
		return inspectResults(ctx, call, next, func(results []customdevice.Buffer) error { return checkFinite(ctx, d, call, results) })
	})
}

func checkHostOperands(operands []customdevice.Buffer) error {
	for _, operand := range operands {
		if host, ok := operand.(customdevice.Host); ok {
			isScalar := len(host.Tensor.Shape()) == 0 // which is what a trace makes of ops.Scalar
			if element, value := firstNonFinite(host.Tensor, isScalar); element != "" {
				return tensor.Errorf(tensor.OutOfRange, "element %s of the data is %v", element, value)
			}
		}
	}
	return nil
}

func checkFinite(ctx context.Context, d customdevice.Device, call customdevice.Call, results []customdevice.Buffer) error {
	values, err := readReplicas(ctx, d, call.Site, results)
	if err != nil || !slices.ContainsFunc(slices.Concat(values...), hasNonFinite) {
		return err
	}
	operands, err := readReplicas(ctx, d, call.Site, call.Operands)
	if err != nil {
		return err
	}
	def, _ := customdevice.LookupOp(call.Op.Name) // computes has found it
	for replica, tensors := range values {
		inputs := operands[replica]
		if def.Collective {
			inputs = slices.Concat(operands...)
		}
		expected := slices.ContainsFunc(inputs, hasNonFinite) || asksForInfinity(def.Name, inputs)
		for i, t := range tensors {
			if element, value := firstNonFinite(t, expected); element != "" {
				return tensor.Errorf(tensor.OutOfRange, "element %s of result %d%s is %v; the operands are %v",
					element, i, onReplica(d, replica), value, operands[replica])
			}
		}
	}
	return nil
}

func asksForInfinity(op string, operands []*tensor.Tensor) bool {
	return op == "Fill" || op == "FillLike" || (op == "Max" || op == "Min") && operands[0].Len() == 0
}

func hasNonFinite(t *tensor.Tensor) bool {
	element, _ := firstNonFinite(t, false)
	return element != ""
}

func firstNonFinite(t *tensor.Tensor, onlyNaN bool) (element string, value float64) {
	if !t.DType().IsFloat() {
		return "", 0
	}
	for i, x := range converted[float64](t) {
		if math.IsNaN(x) || !onlyNaN && math.IsInf(x, 0) {
			return position(t.Shape(), i), x
		}
	}
	return "", 0
}
