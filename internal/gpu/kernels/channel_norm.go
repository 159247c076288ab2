package kernels

import (
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// A channelPass runs the kernels of channel_norm.c over images that have elements.
type channelPass struct {
	*Launcher
	x                    Array
	moments              int // of all examples
	parts, blocks, width int
	shared               arguments
}

func (l *Launcher) newChannelPass(x, moment Array) channelPass {
	channels, pixels := widthOf(x), x.Len()/moment.Len()
	p := channelPass{Launcher: l, x: x, moments: moment.Len()}
	p.width, p.parts = kernel.ColumnCuts(pixels, channels)
	p.blocks = ceilDiv(ceilDiv(ceilDiv(pixels*channels, p.width), p.parts), kernel.SequentialRows)
	p.shared = arguments{
		"x": x, "examples": p.moments / channels, "length": pixels * channels, "channels": channels,
		"width": p.width, "parts": p.parts, "blocks": p.blocks,
	}
	return p
}

func (p channelPass) run(name string, threads int, given ...arguments) {
	p.each(threads, variant{kernel: name, dtype: p.x.DType}, append(given, p.shared)...)
}

// totals runs a kernel that takes two sums of each column, and returns the two of each channel in each part.
func (p channelPass) totals(name string, given arguments) arguments {
	columns := p.moments / widthOf(p.x) * p.parts * p.blocks * p.width
	arrays := arguments{"sums": p.scratch(tensor.Float64, columns, 2), "totals": p.scratch(tensor.Float64, p.moments, p.parts, 2)}
	p.run(name, columns, arrays, given)
	p.run("part_totals", 2*p.moments*p.parts, arrays)
	return arrays
}

func channelMoments(l *Launcher, c call) {
	x, means := c.in[0], c.out[0]
	if x.Len() == 0 {
		l.clear(c.out...)
		return
	}
	p, passes := l.newChannelPass(x, means), 1
	given := arguments{"means": means, "deviations": c.out[1], "scales": l.scratch(tensor.Float64, p.moments), "largest": Array{}}
	if x.DType == tensor.Float64 {
		magnitudes, largest := l.scratch(x.DType, x.Shape...), l.scratch(x.DType, p.moments)
		l.apply(kernel.Abs, magnitudes, x)
		l.reduce(kernel.Maximum, largest, magnitudes.as(p.moments/widthOf(x), x.Len()/p.moments, widthOf(x)), []bool{false, true, false})
		given["largest"], passes = largest, 2 // the second has the mean for its pivot
	}
	p.run("start_moments", p.moments, given)
	for range passes {
		p.run("finish_moments", p.moments, given, p.totals("sum_powers", given))
	}
}

// normPass takes the five operands of ChannelNorm, and returns their factors too.
func (l *Launcher) normPass(c call, in []Array) (channelPass, Array) {
	const factorsLength = 8 // of the struct in channel_norm.c
	p := l.newChannelPass(in[0], in[3])
	factors := l.scratch(p.x.DType, p.moments, factorsLength)
	low, high := catalog.ActivationBounds(c.attrs)
	p.run("norm_factors", p.moments, arguments{
		"factors": factors, "weight": in[1], "bias": in[2], "means": in[3], "deviations": in[4], "low": low, "high": high,
	})
	return p, factors
}

func channelNorm(l *Launcher, c call) {
	if out := c.out[0]; out.Len() > 0 {
		p, factors := l.normPass(c, c.in)
		p.run("channel_norm", out.Len(), arguments{"out": out, "factors": factors})
	}
}

func channelNormWeightGradient(l *Launcher, c call) {
	if c.in[0].Len() == 0 {
		l.clear(c.out...)
		return
	}
	p, factors := l.normPass(c, c.in[1:])
	totals := p.totals("sum_gradients", arguments{"factors": factors, "outer": c.in[0]})
	p.run("finish_gradients", p.moments, totals, arguments{"of_weight": c.out[0], "of_bias": c.out[1]})
}

func channelNormInputGradient(l *Launcher, c call) {
	if out := c.out[0]; out.Len() > 0 {
		p, factors := l.normPass(c, c.in[1:])
		p.run("channel_norm_gradient", out.Len(), arguments{
			"out": out, "factors": factors, "outer": c.in[0], "mean_products": c.in[6], "mean_gradients": c.in[7],
		})
	}
}
