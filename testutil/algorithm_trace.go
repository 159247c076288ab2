package testutil

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/tensor"
)

// tracer is the value that is followed through the calls. It is a prime, so that a length or an index that an
// algorithm sends is seldom a multiple of it.
const tracer = 7919

// tracersIn returns the highest multiple of the tracer in a buffer, over the tracer.
func tracersIn(dtype tensor.DType, buffer []byte) float64 {
	switch dtype {
	case tensor.Float32:
		return tracersAmong[float32](buffer)
	case tensor.Float64:
		return tracersAmong[float64](buffer)
	case tensor.Int32:
		return tracersAmong[int32](buffer)
	case tensor.Int64:
		return tracersAmong[int64](buffer)
	default:
		return 0
	}
}

func tracersAmong[T checkedElement](buffer []byte) (most float64) {
	values, _ := ccl.Typed[T](buffer, nil)
	for _, value := range values {
		if times := float64(value) / tracer; times == math.Trunc(times) {
			most = max(most, times)
		}
	}
	return most
}

// An inputTrace is the way of one input element through the calls, to a wrong element of a member's result.
type inputTrace struct {
	input  inputElement
	member int
	times  float64 // that it is counted in the wrong element
	landed int     // the first element of the member's result that has it, or -1
	log    callLog
}

// ofTerm explains an input that should be counted once.
func (t inputTrace) ofTerm() string {
	name := fmt.Sprintf("member %d's contribution (its element %d)", t.input.member, t.input.index)
	switch {
	case t.times == 0:
		return name + " is missing: " + t.whereLost()
	case t.times == 2:
		return name + " is counted twice: " + t.whereDoubled()
	case t.times > 2:
		return fmt.Sprintf("%s is counted %v times: %s", name, t.times, t.whereDoubled())
	case t.times == 1:
		return name + " arrives or not depending on its value"
	default:
		return fmt.Sprintf("%s is multiplied by %v: %s", name, t.times, t.arrival())
	}
}

// ofStray explains an input that should not be there.
func (t inputTrace) ofStray() string {
	finding := fmt.Sprintf("%v is there and should not be: %s", t.input, t.arrival())
	sends := t.log.matching(func(c *loggedCall) bool { return c.Member == t.input.member && c.sent > 0 })
	if t.input.member != t.member && len(sends) > 0 {
		finding += fmt.Sprintf(", and it left member %d by its %v", t.input.member, sends[0])
	}
	return finding
}

func (t inputTrace) whereLost() string {
	if t.landed >= 0 {
		return fmt.Sprintf("%s, but puts it in element %d", t.arrival(), t.landed)
	}
	arrivals := t.log.matching(func(c *loggedCall) bool { return c.received > 0 })
	if t.input.member == t.member || slices.ContainsFunc(arrivals, func(c *loggedCall) bool { return c.Member == t.member }) {
		return t.arrival() + ", but overwrites it or leaves it out"
	}
	if len(arrivals) == 0 {
		return fmt.Sprintf("member %d never sends it\n%s", t.input.member, t.log.summary(t.input.member))
	}
	last := arrivals[len(arrivals)-1]
	text := fmt.Sprintf("it gets as far as member %d, by its %v, and is never sent on", last.Member, last)
	later := t.log.after(last)
	if len(later) == 0 {
		return fmt.Sprintf("%s\nmember %d made no call after that", text, last.Member)
	}
	return fmt.Sprintf("%s\nafter that, member %d made only these calls:%s", text, last.Member, listCalls(later))
}

func (t inputTrace) whereDoubled() string {
	doubled := t.log.matching(func(c *loggedCall) bool { return c.sent > 1 })
	if len(doubled) == 0 {
		return t.arrival()
	}
	first := slices.MinFunc(doubled, func(a, b *loggedCall) int { return a.began - b.began })
	return fmt.Sprintf("it is first doubled in the %v by member %d, which has it from %s", first, first.Member, t.sources(first.Member, first.began))
}

// arrival says how the tracer came to the member whose result is wrong.
func (t inputTrace) arrival() string {
	return fmt.Sprintf("member %d has it from %s", t.member, t.sources(t.member, math.MaxInt))
}

// sources lists the ways by which the tracer came to a member before an event.
func (t inputTrace) sources(rank, before int) string {
	var ways []string
	if rank == t.input.member {
		ways = append(ways, "its own input")
	}
	for _, call := range t.log[rank] {
		if call.received > 0 && call.ended < before {
			ways = append(ways, "its "+call.String())
		}
	}
	const shown = 3
	switch {
	case len(ways) == 0:
		return "no call that the check can read"
	case len(ways) > shown:
		ways = append(ways[:shown], fmt.Sprintf("%d more calls", len(ways)-shown))
	}
	return strings.Join(ways, " and ")
}
