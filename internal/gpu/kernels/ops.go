package kernels

import (
	"strings"

	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// A call is one op with its arrays, whose types the shape rule has accepted.
type call struct {
	record  *catalog.Op
	attrs   ir.Attrs
	in, out []Array
}

// byName has the ops with kernels of their own, each revision by its name. Elementwise ops, reductions, transposes, slices
// and joins are known by their records, and the rest decompose.
var byName = map[string]func(*Launcher, call){
	"Fill": fill, "FillLike": fill, "Iota": iota64, "Const": constant, "DeviceIndex": deviceIndex,
	"RandomUniform": random(false), "RandomNormal": random(true), "RandomAt": randomAt,
	"BroadcastTo": broadcast, "BroadcastLike": broadcast, "Split": splitUp, "SplitLike": splitUp, "OwnRows": ownRows, "OwnBlocks": ownBlocks,
	"Pad": pad, "PadLike": inverseOf("Slice"), "SpreadLike": inverseOf("Subsample"),
	"Gather": gather, "ScatterAdd": scatterAdd,
	"GatherElements": gatherElements, "ScatterElements": scatterElements, "ScatterAddElements": scatterAddElements,
	"SumLike": sumLike, "CumSum": cumulativeSum, "ArgMax": argMax, "ArgSort": argSort,
	"AllFinite": allFinite, "Assert": assert, "Rotate": rotate,
	"MatMul": matMul, "WideningMatMul": matMul,
	"Conv2D": conv2D, "Conv2D.2": conv2D, "Conv2D.3": conv2D, "ConvTranspose2D": imagesGradient,
	"Conv2DInputGradient": imagesGradient, "Conv2DInputGradient.2": imagesGradient, "Conv2DInputGradient.3": imagesGradient,
	"Conv2DFilterGradient": filtersGradient, "Conv2DFilterGradient.2": filtersGradient, "Conv2DFilterGradient.3": filtersGradient,
	"MaxPool2D": maxPool, "MaxPool2DGradient": unpool(false), "AveragePool2D": averagePool, "AveragePool2DGradient": unpool(true),
	"Softmax": softmax(false), "LogSoftmax": softmax(true), "CrossEntropy": crossEntropy, "CrossEntropyGradient": crossEntropyGradient,
	"LinearCrossEntropy": linearLoss, "LinearCrossEntropyGradient": linearLoss,
	"RMSNorm": rowNorm(false), "RMSNormGradient": rowNormGradient(false),
	"LayerNorm": rowNorm(true), "LayerNormGradient": rowNormGradient(true),
	"ChannelMoments": channelMoments, "ChannelNorm": channelNorm,
	"ChannelNormWeightGradient": channelNormWeightGradient, "ChannelNormInputGradient": channelNormInputGradient,
	"Attention": attention, "AttentionGradient": attentionGradient,
}

func kernelOf(record *catalog.Op) func(*Launcher, call) {
	switch {
	case !record.BuiltIn():
		return nil
	case record.Loop != nil:
		return elementwise
	case record.Folds != nil:
		return reduction
	case record.Rearranges != nil:
		return rearrange
	case record.Joins != nil:
		return join
	}
	return byName[strings.TrimPrefix(record.Name, catalog.TwinName(""))]
}

// Computes reports whether [Launcher.Op] takes an op.
func Computes(record *catalog.Op) bool {
	return kernelOf(record) != nil || record.Decompose != nil && !record.View
}

// Op fills the results of an op that the package [Computes].
func (l *Launcher) Op(record *catalog.Op, attrs ir.Attrs, in, out []Array) {
	defer l.scope()()
	if compute := kernelOf(record); compute != nil {
		compute(l, call{record, attrs, in, out})
		return
	}
	c := catalog.Call{Attrs: attrs}
	for _, a := range in {
		c.Operands = append(c.Operands, valueOf(a))
	}
	for _, a := range out {
		c.Results = append(c.Results, valueOf(a).Type)
	}
	for i, result := range record.Expand(expansion{l}, c) {
		l.Assign(out[i], result.Ref.(Array))
	}
}

// An Epilogue is what a product or a convolution does to its sums before it stores them.
type Epilogue struct {
	Bias *Array // along the last axis, or nil
	Relu bool
}

// Convolve is [Launcher.Op] for a convolution with an epilogue.
func (l *Launcher) Convolve(attrs ir.Attrs, out, x, filters Array, epilogue Epilogue) {
	defer l.scope()()
	l.convolve(out, x, filters, catalog.FilterWindow(attrs, filters.Shape), epilogue)
}

// An expansion runs the ops of a decomposition, in scratch memory.
type expansion struct{ *Launcher }

func valueOf(a Array) ir.Value { return ir.Value{Type: ir.NewType(a.DType, a.Shape), Ref: a} }

// Emit implements [ir.Emitter].
func (e expansion) Emit(_ int, name string, attrs ir.Attrs, operands ...ir.Value) (results []ir.Value) {
	name, attrs = catalog.Revise(name, attrs)
	record := catalog.Of(name)
	var types []ir.Type
	var in, out []Array
	for _, v := range operands {
		types, in = append(types, v.Type), append(in, v.Ref.(Array))
	}
	types, err := record.Infer(attrs, types, 1)
	if err != nil {
		panic(tensor.Errorf(tensor.Internal, "the decomposition misuses %s: %w", name, err))
	}
	if record.View {
		return []ir.Value{valueOf(in[0].as(types[0].Shape()...))}
	}
	for _, t := range types {
		out = append(out, e.scratch(t.DType, t.Shape()...))
		results = append(results, valueOf(out[len(out)-1]))
	}
	e.Op(record, attrs, in, out)
	return results
}

// layoutOf returns that of a dense array.
func layoutOf(a Array) kernel.Layout { return kernel.Dense(a.Shape) }

// stretched returns the strides that show a dense array in a shape that it broadcasts to.
func stretched(shape, to tensor.Shape) []int {
	return append(make([]int, len(to)-len(shape)), kernel.Dense(shape).Strides...)
}
