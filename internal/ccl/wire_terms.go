package ccl

import (
	"slices"

	"github.com/lockstep/lockstep/internal/cores"
	"github.com/lockstep/lockstep/tensor"
)

// A term is the combination of a subtree's inputs. With several members, it has the type of partial results. A payload holds
// terms one after another, each padded so that the next is aligned.
type term struct {
	subtree
	data []byte
}

func padded(bytes int) int { return (bytes + 7) &^ 7 }

func (o operand) termSize(of subtree) int {
	if of.members == 1 {
		return o.size()
	}
	return o.size() / o.dtype.Size() * accumulatorType(o.dtype).Size()
}

// payloadSize returns that of the operands' terms for some subtrees. The last has no padding.
func payloadSize(subtrees []subtree, operands ...operand) (size int) {
	for _, o := range operands {
		for _, s := range subtrees {
			size = padded(size) + o.termSize(s)
		}
	}
	return size
}

// readTerms appends an operand's terms from the front of a payload, and returns the rest of that.
func readTerms(terms []term, payload []byte, o operand, subtrees []subtree) (_ []term, rest []byte) {
	for _, s := range subtrees {
		size := o.termSize(s)
		terms = append(terms, term{s, payload[:size]})
		payload = payload[min(padded(size), len(payload)):]
	}
	return terms, payload
}

// writeTerms joins an operand's sorted terms into those of the given subtrees, at the front of a payload. It returns the
// rest of that.
func (w *wireLink) writeTerms(payload []byte, o operand, subtrees []subtree, terms []term) (rest []byte) {
	for _, s := range subtrees {
		count := 1
		for count < len(terms) && terms[count].first < s.end() {
			count++
		}
		size := o.termSize(s)
		if count == 1 {
			copy(payload, terms[0].data)
		} else {
			w.combine(o.dtype, terms[:count], [][]byte{payload[:size]}, true)
		}
		next := min(padded(size), len(payload))
		clear(payload[size:next]) // the frame has held other messages
		terms, payload = terms[count:], payload[next:]
	}
	return payload
}

// appendInputs adds a term for each member in this process.
func (w *wireLink) appendInputs(terms []term, o operand) []term {
	for member, rank := range w.layout().here().ranks {
		terms = append(terms, term{subtree{rank, 1}, o.inputs[member]})
	}
	return terms
}

// ownPayload combines this process's inputs as far as the tree lets it.
func (w *wireLink) ownPayload(operands ...operand) Frame {
	if len(operands) == 1 && len(w.requests) == 1 {
		return Frame{Bytes: operands[0].inputs[0]}
	}
	subtrees := w.layout().here().subtrees
	payload := NewFrame(payloadSize(subtrees, operands...))
	rest := payload.Bytes
	for _, o := range operands {
		rest = w.writeTerms(rest, o, subtrees, w.appendInputs(nil, o))
	}
	return payload
}

func sortTerms(terms []term) {
	slices.SortFunc(terms, func(a, b term) int { return a.first - b.first })
}

// combine reduces sorted terms on all free cores: to the call's result, or if it is partial to another term.
func (w *wireLink) combine(dtype tensor.DType, terms []term, outputs [][]byte, partial bool) {
	if w.err != nil || len(outputs) == 0 || len(outputs[0]) == 0 {
		return
	}
	r := takeReducer(dtype, w.requests[0].Reduction, terms[len(terms)-1].end()-terms[0].first)
	defer r.release()
	r.isPartial, r.outputs = partial, append(r.outputs, outputs...)
	for _, t := range terms {
		r.inputs, r.spans = append(r.inputs, t.data), append(r.spans, t.members)
	}
	length, step := r.length(), max(combineBytes/len(terms)/dtype.Size(), chunkElements)
	if length <= step {
		r.run()
		return
	}
	cores.Share(w.ctx, (length+step-1)/step, func(part int) {
		own := r.clone()
		defer own.release()
		own.runOn(part*step, min((part+1)*step, length))
	})
}
