package kernel

import (
	"context"
	"math"

	"github.com/lockstep/lockstep/tensor"
)

// Moments are float64, of shape [channels] if they are those of the batch, and else [examples, channels].

// passOver returns a pass over x that has an example for each row of the moments. x must have elements.
func passOver(kind int, x, moments *tensor.Tensor) columnPass {
	shape := x.Shape()
	channels := shape[len(shape)-1]
	return columnPass{kind: kind, dtype: x.DType(), x: x.Bytes(), examples: moments.Len() / channels, rows: x.Len() / moments.Len(), channels: channels}
}

// ChannelMoments gives the mean and the standard deviation of each channel of x. It sums distances from a pivot among the
// elements, so those of a constant are exact. For float32 one pass will do, since float64 has range and digits to spare.
func ChannelMoments(ctx context.Context, mean, deviation, x *tensor.Tensor) error {
	means, deviations := elements[float64](mean), elements[float64](deviation)
	if x.Len() == 0 {
		clear(means)
		clear(deviations)
		return nil
	}
	p := passOver(sumPowers, x, mean)
	for example := range p.examples {
		first := x.Bytes()[example*p.rows*p.channels*p.dtype.Size():][:p.channels*p.dtype.Size()]
		Convert(tensor.Float64, cast[byte](means[example*p.channels:][:p.channels]), p.dtype, first)
	}
	scale, passes := func(int) float64 { return 1 }, 1
	if p.dtype == tensor.Float64 {
		scales := unitScales(ctx, &p)
		scale, passes = func(i int) float64 { return scales[i] }, 2 // the second has the mean for its pivot
	}
	p.factors = func(example, channel int, column *[factorRows]float64) {
		i := example*p.channels + channel
		column[scaleRow], column[pivotRow] = scale(i), means[i]*scale(i)
	}
	for range passes {
		sums, err := p.run(ctx)
		if err != nil {
			return err
		}
		for i := range means {
			first := i + i/p.channels*p.channels
			offset, square := sums[first]/float64(p.rows), sums[first+p.channels]/float64(p.rows)
			deviations[i] = math.Sqrt(max(square-float64(offset*offset), 0)) / scale(i)
			means[i] = (float64(means[i]*scale(i)) + offset) / scale(i)
			if isNaN(deviations[i]) {
				means[i] = deviations[i]
			}
		}
	}
	return nil
}

// unitScales returns, for each moment of float64 elements, a power of two that brings the largest near 1.
func unitScales(ctx context.Context, p *columnPass) []float64 {
	x, scales := cast[float64](p.x), make([]float64, p.examples*p.channels)
	for row := 0; row < p.examples*p.rows && (row%sequentialRows != 0 || ctx.Err() == nil); row++ {
		largest := scales[row/p.rows*p.channels:][:p.channels]
		for i, value := range x[row*p.channels:][:p.channels] {
			largest[i] = max(largest[i], math.Abs(value))
		}
	}
	for i, largest := range scales {
		_, exponent := math.Frexp(largest)
		scales[i] = math.Ldexp(1, -min(max(exponent, -1000), 1000))
	}
	return scales
}

// A ChannelNorm is (X - Mean) / Deviation · Weight + Bias, held between two bounds, of which a NaN is none.
type ChannelNorm struct {
	X, Weight, Bias, Mean, Deviation *tensor.Tensor
	Low, High                        float64
}

func floatsOf(t *tensor.Tensor) func(i int) float64 {
	if t.DType() == tensor.Float32 {
		values := elements[float32](t)
		return func(i int) float64 { return float64(values[i]) }
	}
	values := elements[float64](t)
	return func(i int) float64 { return values[i] }
}

func (n ChannelNorm) pass(kind int) *columnPass {
	p := passOver(kind, n.X, n.Mean)
	weight, bias, means, deviations := floatsOf(n.Weight), floatsOf(n.Bias), elements[float64](n.Mean), elements[float64](n.Deviation)
	p.factors = func(example, channel int, column *[factorRows]float64) {
		i := example*p.channels + channel
		half := float64(means[i] * 0.5)
		column[halfMeanRow], column[inverseRow] = half, 2/deviations[i]
		if p.dtype == tensor.Float32 {
			column[residueRow] = half - float64(float32(half))
		}
		column[weightRow], column[biasRow], column[lowRow], column[highRow] = weight(channel), bias(channel), n.Low, n.High
	}
	return &p
}

// Apply computes the norm.
func (n ChannelNorm) Apply(ctx context.Context, out *tensor.Tensor) error {
	if out.Len() == 0 {
		return nil
	}
	p := n.pass(scaleColumns)
	p.out = out.Bytes()
	_, err := p.run(ctx)
	return err
}

// WeightGradient gives the gradients of the weight and the bias, apart for each row of the moments.
func (n ChannelNorm) WeightGradient(ctx context.Context, weight, bias, gradient *tensor.Tensor) error {
	if gradient.Len() == 0 {
		clear(weight.Bytes())
		clear(bias.Bytes())
		return nil
	}
	p := n.pass(sumGradients)
	p.g = gradient.Bytes()
	sums, err := p.run(ctx)
	row := p.channels * p.dtype.Size()
	for i := range 2 * p.examples {
		into := [2]*tensor.Tensor{weight, bias}[i%2].Bytes()[i/2*row:][:row]
		Convert(p.dtype, into, tensor.Float64, cast[byte](sums[i*p.channels:][:p.channels]))
	}
	return err
}

// InputGradient gives the gradient of X, with the part that passes through the moments. For that it takes two means, over
// the elements that share those: of the normalized values times their gradients, and of those gradients.
func (n ChannelNorm) InputGradient(ctx context.Context, out, gradient, meanProduct, meanGradient *tensor.Tensor) error {
	if out.Len() == 0 {
		return nil
	}
	p := n.pass(inputGradient)
	common, products, gradients := p.factors, floatsOf(meanProduct), floatsOf(meanGradient)
	p.factors = func(example, channel int, column *[factorRows]float64) {
		common(example, channel, column)
		i := example*p.channels + channel
		column[meanProductRow], column[meanGradientRow] = products(i), gradients(i)
		column[reciprocalRow] = column[inverseRow] * 0.5
	}
	p.g, p.out = gradient.Bytes(), out.Bytes()
	_, err := p.run(ctx)
	return err
}
