package ccl

import (
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

// An operand is one buffer of a reduction, as the members in this process have it.
type operand struct {
	dtype    tensor.DType
	inputs   [][]byte // by member
	outputs  [][]byte // of those that get the result
	receiver int      // the one process that has such members, or everyone
}

const everyone = -1

func (o operand) size() int { return len(o.inputs[0]) }

// slice returns a stretch of the operand.
func (o operand) slice(start, stop int) operand {
	stretches := make([][]byte, 0, len(o.inputs)+len(o.outputs))
	for _, list := range [][][]byte{o.inputs, o.outputs} {
		for _, data := range list {
			stretches = append(stretches, data[start:stop])
		}
	}
	o.inputs, o.outputs = stretches[:len(o.inputs)], stretches[len(o.inputs):]
	return o
}

// operands returns those of the call. A reduce-scatter has one for each member's part.
func (w *wireLink) operands() []operand {
	asked, l := w.requests[0], w.layout()
	if asked.Kind == ReduceScatter {
		return w.scatteredOperands()
	}
	operands := w.scratch.operand[:]
	if len(asked.buffers) == 1 {
		operands[0] = operand{inputs: w.scratch.buffers[:0:1], outputs: w.scratch.buffers[1:1]}
	} else {
		operands = make([]operand, len(asked.buffers))
	}
	for i := range operands {
		o := &operands[i]
		o.dtype, o.receiver = asked.buffers[i].dtype, everyone
		if asked.Kind == Reduce {
			o.receiver = l.processOf[asked.Root]
		}
		for _, r := range w.requests {
			o.inputs = append(o.inputs, r.buffers[i].src)
			if len(r.buffers[i].dst) > 0 {
				o.outputs = append(o.outputs, r.buffers[i].dst)
			}
		}
	}
	return operands
}

func (w *wireLink) scatteredOperands() []operand {
	l, operands := w.layout(), make([]operand, len(w.membership.ranks))
	for rank := range operands {
		o := &operands[rank]
		o.dtype, o.receiver = w.requests[0].buffers[0].dtype, l.processOf[rank]
		for _, r := range w.requests {
			o.inputs = append(o.inputs, r.partFor(rank))
		}
	}
	for i, rank := range l.here().ranks {
		if b := &w.requests[i].buffers[0]; w.fit(b, operands[rank].size()) {
			operands[rank].outputs = [][]byte{b.dst}
		}
	}
	return operands
}

// Below fusedBytes, copying a buffer costs less than a message of its own.
const fusedBytes = 256 << 10

// withFusion has reduce take the small operands of each type as one.
func (w *wireLink) withFusion(operands []operand, reduce func([]operand)) {
	if len(operands) == 1 || w.requests[0].Kind != AllReduce {
		reduce(operands)
		return
	}
	var travelling []operand
	var fusions []fusion
	for _, o := range operands {
		isAlike := func(other operand) bool { return other.dtype == o.dtype && other.size() < fusedBytes }
		switch {
		case !isAlike(o):
			travelling = append(travelling, o)
		case !slices.ContainsFunc(fusions, func(f fusion) bool { return f.dtype == o.dtype }):
			f := w.fuse(slices.DeleteFunc(slices.Clone(operands), func(other operand) bool { return !isAlike(other) }))
			travelling, fusions = append(travelling, f.operand), append(fusions, f)
		}
	}
	if w.err == nil {
		reduce(travelling)
	}
	for _, f := range fusions {
		if w.err == nil {
			f.split()
		}
		f.frame.Release()
	}
}

// A fusion is an operand that holds copies of the inputs of several. Its result replaces the first member's.
type fusion struct {
	operand
	parts []operand
	frame Frame
}

func (w *wireLink) fuse(parts []operand) fusion {
	f := fusion{operand: operand{dtype: parts[0].dtype, receiver: everyone}, parts: parts}
	size := 0
	for _, part := range parts {
		size += part.size()
	}
	if total := size * len(w.requests); total <= MaxMessage {
		f.frame = NewFrame(total)
	} else {
		f.frame.Bytes, w.err = allocate(total)
	}
	for member := 0; member < len(w.requests) && w.err == nil; member++ {
		input := f.frame.Bytes[member*size:][:0]
		for _, part := range parts {
			input = append(input, part.inputs[member]...)
		}
		f.inputs = append(f.inputs, input)
		f.outputs = f.inputs[:1]
	}
	return f
}

func (f fusion) split() {
	result := f.outputs[0]
	for _, part := range f.parts {
		for _, output := range part.outputs {
			copy(output, result)
		}
		result = result[part.size():]
	}
}
