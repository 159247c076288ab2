package kernel

import (
	"context"
	"unsafe"

	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/tensor"
)

// A Chain is several elementwise ops of one length. It runs them all on one short stretch after another, so that
// what they hand each other never leaves the first-level cache. The bits are those of running each by itself.
type Chain struct {
	Links       []Link
	Length      int
	Period      int // of the Repeating operands, or 0
	Temporaries int
}

// A Link is one op of a chain.
type Link struct {
	Op       Op
	Result   Place
	Operands []Place
}

// A Place is where a link finds or leaves elements.
type Place struct {
	Spacing Spacing
	Index   int // among the temporaries, or else among the arrays
	DType   tensor.DType
}

// A Spacing says how a place's elements line up with the chain's.
type Spacing uint8

// The spacings.
const (
	Whole     Spacing = iota // one for each
	Single                   // one for all
	Repeating                // the period's, again and again
	Temporary                // only those of the current stretch
)

// MaxPeriod is the longest period that fits a stretch.
const MaxPeriod = 1024

// MayFail reports whether the op can fail with results of that type, which keeps it out of a chain.
func (op Op) MayFail(result tensor.DType) bool { return op.divides() && !result.IsFloat() }

func (op Op) divides() bool { return op == Div || op == Fmod || op == Remainder }

// Run computes the chain on the arrays that its places name. It stops when ctx ends.
func (c *Chain) Run(ctx context.Context, arrays [][]byte) error {
	stretch := MaxPeriod / max(c.Period, 1) * max(c.Period, 1)
	if c.Length <= leastSpan {
		c.runSpan(arrays, stretch, 0, c.Length, nil)
		return nil
	}
	span := roundUp(spanOf(ctx, c.Length), stretch)
	cores.Share(ctx, ceilDiv(c.Length, span), func(part int) {
		if ctx.Err() == nil {
			c.runSpan(arrays, stretch, part*span, min((part+1)*span, c.Length), nil)
		}
	})
	return ctx.Err()
}

// leastSpan is the most elements of an elementwise loop that are not worth another core.
const leastSpan = maxRun / 2

// spanOf returns the length of the parts of a long loop: about maxRun at most, and as many for each core.
func spanOf(ctx context.Context, length int) int {
	parts := ceilDiv(length, maxRun)
	threads := min(cores.Threads(ctx), ceilDiv(length, leastSpan))
	return ceilDiv(length, roundUp(parts, threads))
}

// A cursor walks a place from stretch to stretch.
type cursor struct {
	data []byte
	step int // bytes for each element that is done
}

// A boundLink is a link with its memory.
type boundLink struct {
	loop     loop // nil for a cast
	cursors  [4]cursor
	repeated int
}

// runSpan shows each stretch of the last link's result to seen, unless that is nil.
func (c *Chain) runSpan(arrays [][]byte, stretch, start, stop int, seen func([]byte)) {
	const room = MaxPeriod * 8 // for a stretch of any type
	w := takeWorkspace(tensor.Uint8)
	defer w.release()
	temporaries, copies := w.area(forPartials, c.Temporaries*room), w.area(forLeft, min(c.Period, 1)*3*len(c.Links)*room)
	bind := func(p Place) cursor {
		switch p.Spacing {
		case Whole:
			return cursor{arrays[p.Index][:c.Length*p.DType.Size()], p.DType.Size()}
		case Temporary:
			return cursor{data: temporaries[p.Index*room:][:room]}
		case Repeating:
			own := copies[:min(stretch, stop-start)*p.DType.Size()]
			Fill(own, arrays[p.Index])
			copies = copies[room:]
			return cursor{data: own}
		}
		return cursor{data: arrays[p.Index]}
	}
	for _, link := range c.Links {
		b := boundLink{loop: active.loops[link.Op][link.Operands[len(link.Operands)-1].DType], cursors: [4]cursor{bind(link.Result)}}
		for i, p := range link.Operands {
			b.cursors[i+1] = bind(p)
			if p.Spacing == Single {
				b.repeated |= 1 << i
			}
		}
		w.links = append(w.links, b)
	}
	for ; start < stop; start += stretch {
		n := min(stretch, stop-start)
		for i := range w.links {
			b := &w.links[i]
			if c.Links[i].Op == Cast {
				to, from := c.Links[i].Result.DType, c.Links[i].Operands[0].DType
				Convert(to, b.cursors[0].from(start)[:n*to.Size()], from, b.cursors[1].from(start)[:n*from.Size()])
				continue
			}
			b.loop(b.cursors[0].at(start), b.cursors[1].at(start), b.cursors[2].at(start), b.cursors[3].at(start), n, b.repeated)
		}
		if last := len(c.Links) - 1; seen != nil {
			seen(w.links[last].cursors[0].from(start)[:n*c.Links[last].Result.DType.Size()])
		}
	}
}

func (c *cursor) from(element int) []byte { return c.data[element*c.step:] }

func (c *cursor) at(element int) *byte { return unsafe.SliceData(c.from(element)) }
