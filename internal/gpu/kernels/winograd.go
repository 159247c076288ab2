package kernels

import "github.com/lockstep/lockstep/internal/kernel"

const winogradPlanes = 16

// A tiling is the 2×2 squares that cover the results of a convolution.
type tiling struct {
	grid    [2]int
	squares int // in all images
}

func tilingOf(results Array) tiling {
	grid := [2]int{ceilDiv(results.Shape[1], 2), ceilDiv(results.Shape[2], 2)}
	return tiling{grid, results.Shape[0] * grid[0] * grid[1]}
}

// transform runs a kernel of winograd.c between planes and some images, whose squares start so much padding before them.
func (l *Launcher) transform(name string, planes, images Array, t tiling, padding [2]int, given arguments) {
	length := planes.Len() / winogradPlanes
	l.each(length, variant{kernel: name, dtype: planes.DType}, given, arguments{
		"planes": planes, "plane_length": length, "channels": planes.Shape[2], "lengths": pixelsOf(images), "grid": t.grid, "padding": padding,
	})
}

func (l *Launcher) planesOf(x Array, t tiling, padding [2]int, ofResults bool) Array {
	planes := l.scratch(x.DType, winogradPlanes, t.squares, x.Shape[3])
	l.transform("images_to_planes", planes, x, t, padding, arguments{"x": x, "of_results": ofResults})
	return planes
}

// winograd correlates x with filters of [3, 3, inputs, outputs], which it reverses if asked.
func (l *Launcher) winograd(out, x, filters Array, reversed bool, padding [2]int, epilogue Epilogue) {
	t, inputs, outputs := tilingOf(out), x.Shape[3], out.Shape[3]
	right, sums := l.scratch(x.DType, winogradPlanes, inputs, outputs), l.scratch(x.DType, winogradPlanes, t.squares, outputs)
	l.transform("filters_to_planes", right, x, t, padding, arguments{"filters": filters, "reversed": reversed})
	left := l.planesOf(x, t, padding, false)
	l.multiplyMatrices(&product{out: sums, order: kernel.WindowOrder(1, inputs)}, factorOf(left, false), factorOf(right, false))
	given := epilogue.arguments()
	given["out"] = out
	l.transform("planes_to_images", sums, out, t, [2]int{}, given)
}

func (l *Launcher) winogradFiltersGradient(c convolution) {
	t := tilingOf(c.y)
	left, right := l.planesOf(c.x, t, c.window.Padding, false), l.planesOf(c.y, t, [2]int{}, true)
	sums := l.scratch(c.x.DType, winogradPlanes, c.inputs, c.outputs)
	l.multiplyMatrices(&product{out: sums, order: c.WinogradFilterOrder()}, factorOf(left, true), factorOf(right, false))
	l.transform("planes_to_filters", sums, c.x, t, [2]int{}, arguments{"out": c.filters})
}
