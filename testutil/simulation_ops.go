package testutil

import (
	"strings"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/tensor"
)

// timeOf returns how long an op takes on one replica.
func (p *Processor) timeOf(op customdevice.Op, operands []customdevice.Type) time.Duration {
	def, err := customdevice.LookupOp(op.Name)
	if err != nil || def.Collective || def.View || def.Foreign || def.Name == customdevice.OpConst {
		return 0
	}
	if p.OpTime != nil {
		return p.OpTime(op, operands)
	}
	name := builtInName(op.Name)
	if count, ok := multiplyAdds(name, op, operands); ok {
		return timeFor(2*count, p.FLOPS)
	}
	return timeFor(bytesMoved(name, def, op, operands), p.Bandwidth)
}

// builtInName returns the name that all revisions of an op share, or nothing for an op that a program has registered.
func builtInName(name string) string {
	if !catalog.Of(name).BuiltIn() {
		return ""
	}
	name, _, _ = strings.Cut(strings.TrimPrefix(name, catalog.TwinName("")), ".")
	return name
}

// multiplyAdds counts those of an op that consists of matrix products. Masks and padding save none.
func multiplyAdds(name string, op customdevice.Op, operands []customdevice.Type) (count float64, ok bool) {
	if len(operands) < 2 || len(op.Results) == 0 {
		return 0, false
	}
	a, b, result := operands[0].ShapeOn(0), operands[1].ShapeOn(0), op.Results[0].ShapeOn(0)
	switch name {
	case "MatMul", "WideningMatMul":
		inner := len(a) - 1
		if op.Attrs.Bool("transpose_a") {
			inner--
		}
		return elements(result) * float64(a[inner]), true
	case "Conv2D":
		return elements(result) * elements(b[1:]), true
	case "Conv2DInputGradient", "ConvTranspose2D":
		return elements(a) * elements(b[1:]), true
	case "Conv2DFilterGradient":
		return elements(a) * elements(result[1:]), true
	case "Attention", "AttentionGradient":
		scores := elements(a[:3]) * float64(b[1])
		keySize, valueSize := a[3], operands[2].ShapeOn(0)[3]
		if name == "Attention" {
			return scores * float64(keySize+valueSize), true
		}
		return scores * float64(3*keySize+2*valueSize), true // the scores are computed again
	case "LinearCrossEntropy":
		return elements(a) * float64(b[0]), true
	case "LinearCrossEntropyGradient":
		return elements(a) * float64(b[0]*len(op.Results)), true // the logits, and a product for each gradient
	case "LSTM", "LSTMGradient", "GRU", "GRUGradient":
		return elements(a[:2]) * elements(b), true
	}
	return 0, false
}

// bytesMoved counts what an op reads and writes.
func bytesMoved(name string, def *customdevice.OpDef, op customdevice.Op, operands []customdevice.Type) (bytes float64) {
	for _, t := range op.Results {
		bytes += bytesOf(t)
	}
	switch name {
	case "Gather", "GatherElements", "LookUp", "PickRows", "Slice": // which read only what they return
		return 2 * bytes
	}
	for i, t := range operands {
		if def.Reads(i) {
			bytes += bytesOf(t)
		}
	}
	return bytes
}

func bytesOf(t customdevice.Type) float64 { return elements(t.ShapeOn(0)) * float64(t.DType.Size()) }

// elements is a float, since products of such counts may overflow an int.
func elements(shape tensor.Shape) float64 { return float64(shape.Len()) }
