package ccl

import "slices"

// serveReduction has a small reduction ride with its check, and sends any other through a pipeline.
func (w *wireLink) serveReduction(digest uint64) verdict {
	operands := w.operands()
	var data piggyback
	if w.isSmall(operands) {
		s := &w.scratch.sums
		*s = sums{w, operands, w.layout().here().subtrees, w.ownPayload(operands...)}
		defer s.release()
		data = s
	}
	if !w.checkAndConfirm(digest, data) {
		return disagreed
	}
	if data == nil {
		w.withFusion(operands, func(fused []operand) { w.reduceInPipeline(w.reduceNatively(fused)) })
	}
	return complete
}

func (w *wireLink) isSmall(operands []operand) bool {
	l, bytes := w.layout(), 0
	if len(l.hops) == 0 || slices.ContainsFunc(operands, w.isNative) {
		return false
	}
	for _, o := range operands {
		bytes += l.widest * padded(o.termSize(subtree{members: 2}))
	}
	return bytes <= w.piggybackBytes()
}

// sums is the piggyback of a reduction: for each operand in turn, the terms of the subtrees that a block of processes has.
type sums struct {
	link     *wireLink
	operands []operand
	subtrees []subtree
	payload  Frame
}

func (s *sums) release() { s.payload.Release() }

func (s *sums) load() []byte { return s.payload.Bytes }

func (s *sums) join(h *hop, theirs []byte) {
	w := s.link
	if len(theirs) != payloadSize(h.theirs, s.operands...) {
		w.garbled(h.from)
		return
	}
	var next Frame
	isLast := h.joined[0].members == len(w.membership.ranks)
	if !isLast {
		next = NewFrame(payloadSize(h.joined, s.operands...))
	}
	own, rest, terms := s.payload.Bytes, next.Bytes, make([]term, 0, 4)
	for _, o := range s.operands {
		terms, own = readTerms(terms[:0], own, o, s.subtrees)
		terms, theirs = readTerms(terms, theirs, o, h.theirs)
		sortTerms(terms)
		if isLast {
			w.combine(o.dtype, terms, o.outputs, false)
		} else {
			rest = w.writeTerms(rest, o, h.joined, terms)
		}
	}
	s.release()
	s.subtrees, s.payload = h.joined, next
}
