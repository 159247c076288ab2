package testutil

import (
	"fmt"
	"slices"
	"strings"
)

// explain says what is wrong with a result, and as far as it can, why.
func (c caseCheck[T]) explain(r *groupRun[[]T], wrong *wrongResult) error {
	result := r.results[wrong.member]
	var err error
	if wrong.element == wrongLength {
		err = fmt.Errorf("member %d's result has length %d, want %d", wrong.member, len(result), wrong.want)
	} else {
		err = fmt.Errorf("member %d's result is wrong in element %d: got %v, want %d", wrong.member, wrong.element, result[wrong.element], wrong.want)
	}
	switch {
	case r.anyFailed:
		return r.withDroppedError(wrong.member, err)
	case wrong.element == wrongLength:
		return fmt.Errorf("%w\n%s", err, r.log.summary(wrong.member))
	}
	findings := diagnosis[T]{c, r.schedule, wrong.member, wrong.element}.findings()
	return fmt.Errorf("%w\n%s\n%s", err, strings.Join(findings, "\n"), r.log.summary(wrong.member))
}

// A diagnosis finds out what a wrong element of a result is made of, by running the case again with most inputs zero.
// It counts on the algorithm only moving and adding values, so that each input contributes by itself.
type diagnosis[T checkedElement] struct {
	caseCheck[T]
	schedule        schedule
	member, element int
}

// findings names a term that does not arrive exactly once, and an input that arrives although it is no term.
func (d diagnosis[T]) findings() []string {
	constant, ok := d.probe(func(inputElement) int { return 0 })
	if !ok {
		return []string{"with zeros for inputs it fails in another way, so it depends on the values"}
	}
	if constant != 0 {
		return []string{fmt.Sprintf("it is %v even if all inputs are 0, so it holds something that is no input", constant)}
	}
	terms := d.terms(nil, d.member, d.element)
	var findings []string
	if term, found := d.bisect(terms, 1); found {
		findings = append(findings, d.trace(term).ofTerm())
	}
	if stray, found := d.bisect(d.inputsOtherThan(terms), 0); found {
		findings = append(findings, d.trace(stray).ofStray())
	}
	if findings == nil {
		return []string{"each contribution is right by itself, so they are combined by something other than an exact sum"}
	}
	return findings
}

func (c collectiveCase) inputsOtherThan(terms []inputElement) (others []inputElement) {
	excluded := setOf(terms)
	for member := range c.size {
		for index := range c.length {
			if e := (inputElement{member, index}); !excluded[e] {
				others = append(others, e)
			}
		}
	}
	return others
}

func setOf(inputs []inputElement) map[inputElement]bool {
	set := make(map[inputElement]bool, len(inputs))
	for _, e := range inputs {
		set[e] = true
	}
	return set
}

// bisect returns one of the inputs that does not reach the element the given number of times.
func (d diagnosis[T]) bisect(inputs []inputElement, times int) (culprit inputElement, found bool) {
	if len(inputs) == 0 || d.reach(inputs, times) {
		return inputElement{}, false
	}
	if len(inputs) == 1 {
		return inputs[0], true
	}
	half := len(inputs) / 2
	if !d.reach(inputs[:half], times) {
		return d.bisect(inputs[:half], times)
	}
	return d.bisect(inputs[half:], times)
}

// reach reports whether the inputs, with all others zero, reach the element the given number of times. A run that
// fails shows nothing against them.
func (d diagnosis[T]) reach(inputs []inputElement, times int) bool {
	want := 0
	for _, e := range inputs {
		want += times * d.input(e)
	}
	chosen := setOf(inputs)
	got, ok := d.probe(func(e inputElement) int {
		if !chosen[e] {
			return 0
		}
		return d.input(e)
	})
	return !ok || got == T(want)
}

// probe returns the element's value for other inputs, if it has one.
func (d diagnosis[T]) probe(input func(inputElement) int) (value T, ok bool) {
	return d.valueIn(d.program(input).run(d.schedule))
}

func (d diagnosis[T]) valueIn(r *groupRun[[]T]) (value T, ok bool) {
	result := r.results[d.member]
	if d.element >= len(result) {
		return 0, false
	}
	return result[d.element], true
}

// trace runs the case with the tracer in one input, and zeros in all others.
func (d diagnosis[T]) trace(input inputElement) inputTrace {
	traced := d.schedule
	traced.traces = true
	r := d.program(func(e inputElement) int {
		if e != input {
			return 0
		}
		return tracer
	}).run(traced)
	value, _ := d.valueIn(r)
	return inputTrace{
		input:  input,
		member: d.member,
		times:  float64(value) / tracer,
		landed: slices.IndexFunc(r.results[d.member], func(value T) bool { return value != 0 }),
		log:    r.log,
	}
}
