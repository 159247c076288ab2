package collective

import (
	"fmt"
	"slices"
	"strings"
	"unsafe"

	"github.com/lockstep/lockstep/tensor"
)

type kind uint8

const (
	allReduce kind = iota
	broadcast
	allGather
)

func (k kind) String() string { return [...]string{"all-reduce", "broadcast", "all-gather"}[k] }

// A request is what one member asks of a collective.
type request struct {
	kind      kind
	reduction Reduction
	root      int
	label     string
	line      string
	buffers   []buffer
	refusal   error // why the member's own arguments are wrong
}

type buffer struct {
	dtype    tensor.DType
	shape    tensor.Shape // nil for a slice
	dst, src []byte
}

func (b buffer) String() string {
	if b.shape != nil {
		return fmt.Sprint(b.dtype, b.shape)
	}
	return fmt.Sprintf("%v[%d]", b.dtype, len(b.src)/b.dtype.Size())
}

func invalid(format string, args ...any) error {
	return tensor.Errorf(tensor.InvalidArgument, format, args...)
}

// check finds what is wrong with the request whatever the other members ask.
func (r *request) check(size int) error {
	if r.root < 0 || r.root >= size {
		return invalid("root %d is not a rank; ranks run from 0 to %d", r.root, size-1)
	}
	if r.kind != allReduce {
		return nil
	}
	for i := range r.buffers {
		b := &r.buffers[i]
		if err := r.reduction.Check(b.dtype); err != nil {
			return err
		}
		if size := b.dtype.Size(); len(b.dst) != len(b.src) {
			return invalid("the output has %d elements and the input %d; they must be equally long", len(b.dst)/size, len(b.src)/size)
		}
		if overlapsPartly(b.dst, b.src) {
			return errOverlap
		}
	}
	return nil
}

var errOverlap = invalid("the output overlaps the input in part; use separate buffers, or work exactly in place")

func overlaps(a, b []byte) bool {
	if len(a) == 0 || len(b) == 0 {
		return false
	}
	return uintptr(unsafe.Pointer(&a[0])) <= uintptr(unsafe.Pointer(&b[len(b)-1])) &&
		uintptr(unsafe.Pointer(&b[0])) <= uintptr(unsafe.Pointer(&a[len(a)-1]))
}

func overlapsPartly(a, b []byte) bool {
	return overlaps(a, b) && (&a[0] != &b[0] || len(a) != len(b))
}

func (r *request) matches(other *request) bool {
	if r.kind != other.kind || r.reduction != other.reduction || r.root != other.root || r.label != other.label {
		return false
	}
	return slices.EqualFunc(r.buffers, other.buffers, func(a, b buffer) bool {
		return a.dtype == b.dtype && (r.kind == allGather || len(a.src) == len(b.src) && a.shape.Equal(b.shape))
	})
}

func (r *request) String() string {
	var text strings.Builder
	text.WriteString(r.kind.String())
	switch r.kind {
	case allReduce:
		fmt.Fprintf(&text, " (%v)", r.reduction)
	case broadcast:
		fmt.Fprintf(&text, " (root %d)", r.root)
	case allGather:
	}
	for i, b := range r.buffers {
		fmt.Fprint(&text, [...]string{" of ", ", "}[min(i, 1)], b)
	}
	if r.label != "" {
		fmt.Fprintf(&text, " labelled %q", r.label)
	}
	if r.line != "" {
		text.WriteString(" at " + r.line)
	}
	return text.String()
}

// agree checks that the requests, one for each rank, describe one collective.
func agree(requests []*request) error {
	for rank, r := range requests {
		if r.refusal != nil {
			return fmt.Errorf("member %d, %v at %s: %w", rank, r.kind, r.line, r.refusal)
		}
	}
	if !slices.ContainsFunc(requests[1:], func(r *request) bool { return !r.matches(requests[0]) }) {
		return nil
	}
	var asks []string
	ranks := map[string][]int{}
	for rank, r := range requests {
		ask := r.String()
		if ranks[ask] == nil {
			asks = append(asks, ask)
		}
		ranks[ask] = append(ranks[ask], rank)
	}
	for i, ask := range asks {
		asks[i] = members(ranks[ask]) + " asked for " + ask
	}
	return invalid("members must make the same calls in the same order, but %s", strings.Join(asks, "; "))
}

// members formats ascending ranks as "member 3" or "members 0-2, 5".
func members(ranks []int) string {
	if len(ranks) == 1 {
		return fmt.Sprint("member ", ranks[0])
	}
	var spans []string
	for start, end := 0, 1; start < len(ranks); start, end = end, end+1 {
		for end < len(ranks) && ranks[end] == ranks[end-1]+1 {
			end++
		}
		span := fmt.Sprint(ranks[start])
		if end > start+1 {
			span += fmt.Sprint("-", ranks[end-1])
		}
		spans = append(spans, span)
	}
	return "members " + strings.Join(spans, ", ")
}
