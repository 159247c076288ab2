package kernels

import (
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/kernel"
)

// pool runs a kernel of pool.c, with a thread for each element of the op's first result.
func (l *Launcher) pool(v variant, c call, large, small Array, given arguments) {
	out, w := c.out[0], catalog.PoolWindow(c.attrs)
	v.dtype = out.DType
	l.each(out.Len(), v, given, arguments{
		"out": out, "count": out.Len(), "channels": out.Shape[3], "large": pixelsOf(large), "small": pixelsOf(small),
		"size": w.Size, "stride": w.Stride, "padding": w.Padding,
	})
}

func maxPool(l *Launcher, c call) {
	l.pool(variant{kernel: "max_pool"}, c, c.in[0], c.out[0], arguments{"x": c.in[0], "chosen": c.out[1]})
}

func averagePool(l *Launcher, c call) {
	l.pool(variant{kernel: "average_pool"}, c, c.in[0], c.out[0], arguments{"x": c.in[0]})
}

func unpool(averages bool) func(*Launcher, call) {
	return func(l *Launcher, c call) {
		out, outer, window := c.out[0], c.in[0], catalog.PoolWindow(c.attrs)
		given := arguments{"outer": outer, "chosen": Array{}, "averages": averages}
		if !averages {
			given["chosen"] = c.in[1]
		}
		given["down"], given["across"] = window.PoolPatch(out.Shape, outer.Shape)
		l.pool(variant{kernel: "unpool", defines: sumOfWindows(window, outer)}, c, out, outer, given)
	}
}

// sumOfWindows defines the type in which the gradients of overlapping windows are added.
func sumOfWindows(window kernel.Window, outer Array) string {
	if window.UnpoolsWide(outer.Shape) {
		return "#define Sum double\n"
	}
	return "#define Sum T\n"
}
