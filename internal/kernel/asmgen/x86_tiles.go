package main

import (
	"fmt"
	"strings"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// strided addresses many rows with one pointer for every seven.
type strided struct {
	bases []reg.Register
	times map[int]reg.Register // the stride, times 1, 3 and 5
}

const rowsPerBase = 7

func newStrided(stride reg.Register) strided {
	s := strided{times: map[int]reg.Register{1: stride, 3: GP64(), 5: GP64()}}
	LEAQ(Mem{Base: stride, Index: stride, Scale: 2}, s.times[3])
	LEAQ(Mem{Base: stride, Index: stride, Scale: 4}, s.times[5])
	return s
}

func (s strided) from(first reg.Register, rows int) strided {
	s.bases = []reg.Register{first}
	for row := rowsPerBase; row < rows; row += rowsPerBase {
		next := GP64()
		LEAQ(s.row(row-1), next)
		ADDQ(s.times[1], next)
		s.bases = append(s.bases, next)
	}
	return s
}

func (s strided) row(i int) Mem {
	m := Mem{Base: s.bases[i/rowsPerBase]}
	if rest := i % rowsPerBase; rest > 0 {
		scale := rest & -rest
		m.Index, m.Scale = s.times[rest/scale], uint8(scale)
	}
	return m
}

func (s strided) advance(by Op) {
	for _, base := range s.bases {
		ADDQ(by, base)
	}
}

// tiler emits the routines of a kernel.tiler.
func (x x86) tiler(p precision) {
	var loops [2][]string
	for i := range loops {
		for rows := 1; rows <= x.tileRows; rows++ {
			loops[i] = append(loops[i], x.begin(fmt.Sprintf("tile%dx%d%s", rows, i+1, p.name), "job *tileJob"))
			x.tiles(p, rows, i+1, x.steps)
		}
	}
	packing := x.begin("tilePacking"+p.name, "job *tileJob")
	x.tiles(p, x.tileRows, 2, x.packingSteps)
	if p == single {
		x.packPanels()
	}
	x.install("set.tilers[tensor.%s] = tiler{vector: %d, pack: packPanels%s, packing: %s,\nnarrow: []tileLoop{%s},\nwide: []tileLoop{%s},\n}",
		p.name, x.bytes, x.name, packing, strings.Join(loops[0], ", "), strings.Join(loops[1], ", "))
	x.lanewiseTiler(p)
	if p == single {
		x.install("set.tilers[tensor.%s].ceilings = true", p.name)
		x.dots()
		x.sparse()
	}
}

// lanewiseTiler emits the tiles of a depthwise convolution.
func (x x86) lanewiseTiler(p precision) {
	for i := range 2 {
		var loops []string
		for rows := 1; rows <= x.tileRows; rows++ {
			loops = append(loops, x.begin(fmt.Sprintf("lanewise%dx%d%s", rows, i+1, p.name), "job *tileJob"))
			x.tiles(p, rows, i+1, x.lanewiseSteps)
		}
		x.install("set.tilers[tensor.%s].lanewise[%d] = []tileLoop{%s}", p.name, i, strings.Join(loops, ", "))
	}
}

// A tile is one that is being emitted.
type tile struct {
	precision
	job           jobFields
	start         func(operand string) reg.Register // returns a pointer to the tile's part of it
	sums          []reg.VecVirtual                  // row by row
	rows, vectors int
}

// tiles emits a kernel.tileLoop. addProducts emits what comes between loading a tile and its epilogue.
func (x x86) tiles(p precision, rows, vectors int, addProducts func(tile)) {
	job, index := fields("tileJob"), copyOf(U32(0))
	start := func(operand string) reg.Register {
		pointer := copyOf(job(operand + "Tile"))
		IMULQ(index, pointer)
		ADDQ(job(operand), pointer)
		return pointer
	}
	sums := make([]reg.VecVirtual, rows*vectors)
	eachInC := func(c reg.Register, visit func(sum reg.VecVirtual, place Mem)) {
		for i, sum := range sums {
			if i > 0 && i%vectors == 0 {
				ADDQ(job("cRow"), c)
			}
			visit(sum, Mem{Base: c, Disp: i % vectors * x.bytes})
		}
	}

	Label("tile")
	for i := range sums {
		sums[i] = x.zero()
	}
	// A tile that starts from c needs it at once, so the one before asks for it. What follows the last may be another core's.
	next := start("c")
	job.when("accumulate", CMPB, func() {
		eachInC(copyOf(next), func(sum reg.VecVirtual, place Mem) { VMOVUPS(place, sum) })
		following := copyOf(index)
		INCQ(following)
		CMPQ(following, job("tiles"))
		JGE(LabelRef("accumulateDone"))
		ADDQ(job("cTile"), next)
	})
	eachInC(next, func(_ reg.VecVirtual, place Mem) {
		if place.Disp%64 == 0 {
			prefetchToWrite(place)
		}
	})

	job.when("ahead", CMPQ, func() { prefetchSteps(copyOf(job("ahead"))) })

	addProducts(tile{p, job, start, sums, rows, vectors})

	job.when("add", CMPB, func() {
		eachInC(start("c"), func(sum reg.VecVirtual, place Mem) { choose(p, VADDPS, VADDPD)(place, sum, sum) })
	})
	job.when("bias", CMPQ, func() {
		bias := start("bias")
		for i, sum := range sums {
			choose(p, VADDPS, VADDPD)(Mem{Base: bias, Disp: i % vectors * x.bytes}, sum, sum)
		}
	})
	job.when("multiply", CMPB, func() {
		eachInC(start("c"), func(sum reg.VecVirtual, place Mem) { choose(p, VMULPS, VMULPD)(place, sum, sum) })
	})
	job.when("relu", CMPB, func() { x.relu(p, sums) })
	if p == single {
		job.when("ceiling", CMPL, func() {
			ceiling := x.broadcast(p, job("ceiling"))
			for _, sum := range sums {
				VMINPS(sum, ceiling, sum) // which hands on a NaN, as relu does
			}
		})
	}
	eachInC(start("c"), func(sum reg.VecVirtual, place Mem) { VMOVUPS(sum, place) })
	INCQ(index)
	CMPQ(index, job("tiles"))
	JL(LabelRef("tile"))
	finish()
}

// prefetchSteps takes one step of each of two kernel.prefetch.
func prefetchSteps(prefetches reg.Register) {
	for i := range 2 {
		field := func(name string) Mem { return Mem{Symbol: Symbol{Name: "prefetch_" + name}, Base: prefetches} }
		name, next, stop := fmt.Sprint("ahead", i), copyOf(field("next")), copyOf(field("step"))
		ADDQ(next, stop)
		CMPQ(next, field("end"))
		JAE(LabelRef(name + "Done"))
		Label(name)
		PREFETCHT0(Mem{Base: next})
		ADDQ(U8(64), next)
		CMPQ(next, stop)
		JB(LabelRef(name))
		MOVQ(next, field("next"))
		Label(name + "Done")
		if i == 0 {
			LEAQ(field("_size"), prefetches)
		}
	}
}

// steps adds the products of a b that is stored row by row.
func (x x86) steps(t tile) {
	p, job, sums, vectors := t.precision, t.job, t.sums, t.vectors
	a, b := newStrided(copyOf(job("aRow"))).from(t.start("a"), t.rows), t.start("b")
	aStep, bStep := copyOf(job("aStep")), copyOf(job("bStep"))
	countDown("segment", copyOf(job("segments")), func() {
		depth := copyOf(job("depth"))
		if vectors == 2 && t.rows > x.tileRows/2 {
			for _, knownStep := range []int{p.size, 2 * x.bytes} { // a as it lies, and packed
				x.unrolledSteps(t, a, b, [2]reg.Register{aStep, bStep}, knownStep, depth)
			}
		}
		repeat("step", depth, 1, func() {
			x.prefetchRight(Mem{Base: b, Index: bStep, Scale: 8}, vectors)
			x.multiplyAdd(p, sums, vectors, a.row, Mem{Base: b})
			a.advance(aStep)
			ADDQ(bStep, b)
		})
		a.advance(job("aSkip"))
	})
}

// lanewiseSteps adds the products of a's vectors with b's.
func (x x86) lanewiseSteps(t tile) {
	a, b := newStrided(copyOf(t.job("aRow"))).from(t.start("a"), t.rows), t.start("b")
	aStep, bStep := copyOf(t.job("aStep")), copyOf(t.job("bStep"))
	countDown("segment", copyOf(t.job("segments")), func() {
		countDown("step", copyOf(t.job("depth")), func() {
			for i := range t.vectors {
				right := x.load(Mem{Base: b, Disp: i * x.bytes})
				for row := range t.rows {
					choose(t.precision, VFMADD231PS, VFMADD231PD)(a.row(row).Offset(i*x.bytes), right, t.sums[row*t.vectors+i])
				}
			}
			a.advance(aStep)
			ADDQ(bStep, b)
		})
		a.advance(t.job("aSkip"))
	})
}

// prefetchRight is for AVX-512: at a line for each vector, b outruns the hardware's own prefetching. With AVX2 it does
// not, and the instruction is a loss on a core whose other thread is busy.
func (x x86) prefetchRight(ahead Mem, vectors int) {
	for i := 0; x.wide() && i < vectors; i++ {
		PREFETCHT0(ahead.Offset(i * x.bytes))
	}
}

// unrolledSteps takes most of the depth in fewer instructions, if b is packed and a has the given step.
func (x x86) unrolledSteps(t tile, a strided, b reg.Register, actual [2]reg.Register, aStep int, depth reg.Register) {
	const steps = 4
	name, panel := fmt.Sprint("unrolled", aStep), 2*x.bytes
	for i, known := range []int{aStep, panel} {
		CMPQ(actual[i], U32(known))
		JNE(LabelRef(name + "Done"))
	}
	repeat(name, depth, steps, func() {
		for step := range steps {
			x.prefetchRight(Mem{Base: b, Disp: (step + 8) * panel}, 2)
			x.multiplyAdd(t.precision, t.sums, 2, func(row int) Mem { return a.row(row).Offset(step * aStep) }, Mem{Base: b, Disp: step * panel})
		}
		a.advance(U32(steps * aStep))
		ADDQ(U32(steps*panel), b)
	})
}

// packingSteps adds the products of a b that is read at its source, and stored as a panel.
func (x x86) packingSteps(t tile) {
	const stepsAhead = 24
	a, b, source := newStrided(copyOf(t.job("aRow"))).from(t.start("a"), t.rows), t.start("b"), t.start("source")
	sourceStep, ahead := copyOf(t.job("sourceStep")), GP64()
	IMUL3Q(U8(stepsAhead), sourceStep, ahead)
	countDown("step", copyOf(t.job("depth")), func() {
		for line := 0; line < 2*x.bytes; line += 64 {
			PREFETCHT0(Mem{Base: source, Index: ahead, Scale: 1, Disp: line})
		}
		for i, vector := range x.multiplyAdd(t.precision, t.sums, 2, a.row, Mem{Base: source}) {
			VMOVUPS(vector, Mem{Base: b, Disp: i * x.bytes})
		}
		a.advance(t.job("aStep"))
		ADDQ(sourceStep, source)
		ADDQ(U32(2*x.bytes), b)
	})
}

// multiplyAdd emits one level of depth, and returns b's vectors.
func (x x86) multiplyAdd(p precision, sums []reg.VecVirtual, vectors int, a func(row int) Mem, b Mem) []reg.VecVirtual {
	right := make([]reg.VecVirtual, vectors)
	for i := range right {
		right[i] = x.load(b.Offset(i * x.bytes))
	}
	for row := range len(sums) / vectors {
		if x.wide() && vectors == 1 {
			VFMADD231PS_BCST(a(row), right[0], sums[row])
			continue
		}
		element := x.broadcast(p, a(row))
		for i := range right {
			choose(p, VFMADD231PS, VFMADD231PD)(right[i], element, sums[row*vectors+i])
		}
	}
	return right
}

// packPanels emits a routine that copies a few rows of b into each of several panels.
func (x x86) packPanels() {
	x.begin("packPanels", "dst, src *byte, panelStride, srcStride, rows, panels int")
	dst, src, panelStride, srcStride := param("dst"), param("src"), param("panelStride"), param("srcStride")
	countDown("panel", param("panels"), func() {
		to, from := copyOf(dst), copyOf(src)
		countDown("row", param("rows"), func() {
			for _, offset := range []int{0, x.bytes} {
				VMOVUPS(x.load(Mem{Base: from, Disp: offset}), Mem{Base: to, Disp: offset})
			}
			ADDQ(U32(2*x.bytes), to)
			ADDQ(srcStride, from)
		})
		ADDQ(panelStride, dst)
		ADDQ(U32(2*x.bytes), src)
	})
	finish()
}
