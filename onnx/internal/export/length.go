package export

import "slices"

// A length is each·batch + more.
type length struct{ each, more int }

// fit returns the length that gives a number in each trace. There must be one.
func (w *writer) fit(of func(t *trace) int) length {
	first, second := w.traces[0], w.traces[1]
	each := (of(second) - of(first)) / (second.batch - first.batch)
	l := length{each, of(first) - each*first.batch}
	if slices.ContainsFunc(w.traces, func(t *trace) bool { return of(t) != l.each*t.batch+l.more }) {
		w.refuse()
	}
	return l
}

func (w *writer) dim(value, axis int) length {
	return w.fit(func(t *trace) int { return t.types[value].Dim(axis) })
}

// fixed returns a length that must not depend on the batch.
func (w *writer) fixed(value, axis int) int {
	l := w.dim(value, axis)
	if l.each != 0 {
		w.refuse()
	}
	return l.more
}

func (w *writer) dims(value int) (lengths []length) {
	for axis := range w.typeOf(value).Rank() {
		lengths = append(lengths, w.dim(value, axis))
	}
	return lengths
}

// vector writes lengths as int64s.
func (w *writer) vector(lengths ...length) string {
	each, more := make([]int, len(lengths)), make([]int, len(lengths))
	for i, l := range lengths {
		each[i], more[i] = l.each, l.more
	}
	for _, input := range w.inputs {
		axis := slices.Index(input.Shape, -1)
		if axis >= 0 && slices.ContainsFunc(each, func(n int) bool { return n != 0 }) {
			batch := w.with("Shape", attributes{"start": axis, "end": axis + 1}, input.Name)
			return w.node("Add", w.node("Mul", batch, w.ints(each...)), w.ints(more...))
		}
	}
	return w.ints(more...)
}

// number writes a length as a scalar.
func (w *writer) number(l length) string { return w.node("Squeeze", w.vector(l)) }

// reshape gives x the shape of a value. One free length needs no arithmetic.
func (w *writer) reshape(x string, value int) string {
	lengths := w.dims(value)
	free := slices.IndexFunc(lengths, func(l length) bool { return l.each != 0 })
	if free >= 0 && !slices.Contains(lengths, length{}) {
		lengths[free] = length{0, -1}
	}
	return w.with("Reshape", attributes{"allowzero": slices.Contains(lengths, length{})}, x, w.vector(lengths...))
}

// expand repeats x to the shape of a value.
func (w *writer) expand(x string, value int) string {
	if w.typeOf(value).Rank() == 0 {
		return x
	}
	return w.node("Expand", x, w.vector(w.dims(value)...))
}
