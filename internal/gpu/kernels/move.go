package kernels

import (
	"encoding/binary"
	"slices"

	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// turnedSide is that of the squares in which matrices are transposed.
const turnedSide = 32

// Copy sets some elements of one array to some of another, of the same shape.
func (l *Launcher) Copy(dst Array, to kernel.Layout, src Array, from kernel.Layout) {
	if to.Shape.Len() == 0 {
		return
	}
	newWalk(to.Shape, to.Strides, from.Strides).launches(maxAxes, func(part walk, _ int, starts []int) {
		given := arguments{"out": dst.from(to.Offset + starts[0]), "x": src.from(from.Offset + starts[1]), "size": dst.DType.Size()}
		rows := slices.Index(part.strides[1], 1) // the axis along which src lies in order
		if rows < 1 || part.strides[0][0] != 1 || min(part.shape[0], part.shape[rows]) < turnedSide/4 {
			l.each(part.length(), variant{kernel: "copy"}, given, part.arguments("out_strides", "x_strides"))
			return
		}
		given["rows"], given["out_row"] = part.shape[rows], part.strides[0][rows]
		given["columns"], given["x_column"] = part.shape[0], part.strides[1][0]
		others := part.without(rows, rows+1).without(0, 1)
		squares := ceilDiv(part.shape[rows], turnedSide) * ceilDiv(part.shape[0], turnedSide)
		l.launch(others.length()*squares, variant{kernel: "transpose"}, given, others.arguments("out_strides", "x_strides"))
	})
}

// Assign copies all of an array to another, unless they are one.
func (l *Launcher) Assign(dst, src Array) {
	if dst.Memory != src.Memory || dst.Offset != src.Offset {
		l.Copy(dst, layoutOf(dst), src, layoutOf(dst))
	}
}

// transposed returns a copy of an array with its axes in another order.
func (l *Launcher) transposed(x Array, order ...int) Array {
	from := layoutOf(x).Transpose(order)
	out := l.scratch(x.DType, from.Shape...)
	l.Copy(out, layoutOf(out), x, from)
	return out
}

// bitsOf returns those of a number as an element of some type.
func bitsOf(dtype tensor.DType, value float64) int64 {
	var word [8]byte
	copy(word[:], kernel.Element(dtype, value))
	return int64(binary.LittleEndian.Uint64(word[:]))
}

// Fill sets every element to a number.
func (l *Launcher) Fill(out Array, value float64) {
	l.each(out.Len(), variant{kernel: "fill"}, arguments{"out": out, "size": out.DType.Size(), "length": out.Len(), "bits": bitsOf(out.DType, value)})
}

func (l *Launcher) clear(arrays ...Array) {
	for _, a := range arrays {
		l.Fill(a, 0)
	}
}

func fill(l *Launcher, c call)        { l.Fill(c.out[0], c.attrs.Float("value")) }
func deviceIndex(l *Launcher, c call) { l.Fill(c.out[0], float64(l.site.Replica)) }

func iota64(l *Launcher, c call) {
	l.each(c.out[0].Len(), variant{kernel: "iota"}, arguments{"out": c.out[0], "length": c.out[0].Len()})
}

func constant(l *Launcher, c call) {
	l.Assign(c.out[0], l.table(c.out[0].DType, catalog.LiteralTensor(c.attrs).Bytes()))
}

func ownRows(l *Launcher, c call) {
	l.Assign(c.out[0], c.in[0].from(c.attrs.Ints("offsets")[l.site.Replica]))
}

func ownBlocks(l *Launcher, c call) {
	l.Assign(c.out[0], c.in[0].from(catalog.OwnBlocksOffset(l.site, c.attrs, c.in[0].Shape)))
}

func broadcast(l *Launcher, c call) {
	out, x := c.out[0], c.in[0]
	l.Copy(out, layoutOf(out), x, kernel.Layout{Shape: out.Shape, Strides: stretched(x.Shape, out.Shape)})
}

func rearrange(l *Launcher, c call) {
	l.Copy(c.out[0], layoutOf(c.out[0]), c.in[0], c.record.Rearranges(c.attrs, layoutOf(c.in[0])))
}

// inverseOf returns the kernel that puts elements, among zeros, where another op would take them from.
func inverseOf(name string) func(*Launcher, call) {
	return func(l *Launcher, c call) {
		out, x := c.out[0], c.in[0]
		l.clear(out)
		l.Copy(out, catalog.Of(catalog.Own(name)).Rearranges(c.attrs, layoutOf(out)), x, layoutOf(x))
	}
}

func pad(l *Launcher, c call) {
	l.clear(c.out[0])
	eachPart(c.out[0], c.in, c.attrs.Int("axis"), c.attrs.Int("before"), func(part Array, place kernel.Layout) {
		l.Copy(c.out[0], place, part, layoutOf(part))
	})
}

func join(l *Launcher, c call) {
	eachPart(c.out[0], c.in, c.record.Joins(c.attrs), 0, func(part Array, place kernel.Layout) {
		l.Copy(c.out[0], place, part, layoutOf(part))
	})
}

func splitUp(l *Launcher, c call) {
	eachPart(c.in[0], c.out, c.attrs.Int("axis"), 0, func(part Array, place kernel.Layout) {
		l.Copy(part, layoutOf(part), c.in[0], place)
	})
}

// eachPart visits parts that follow one another along an axis of a whole, from start on.
func eachPart(whole Array, parts []Array, axis, start int, visit func(part Array, place kernel.Layout)) {
	axis = (axis + len(whole.Shape)) % len(whole.Shape)
	for _, part := range parts {
		visit(part, layoutOf(whole).Slice(axis, start, part.Shape[axis]))
		start += part.Shape[axis]
	}
}
