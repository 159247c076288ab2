package ccl

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// describe says what was asked of the given data.
func (c *Call) describe(data string) string {
	var details []string
	if kinds[c.Kind].reduces {
		details = append(details, c.Reduction.String())
	}
	switch {
	case kinds[c.Kind].rooted:
		details = append(details, fmt.Sprint("root ", c.Root))
	case c.Kind == Send:
		details = append(details, fmt.Sprint("to ", c.Peer))
	case c.Kind == Receive:
		details = append(details, fmt.Sprint("from ", c.Peer))
	}
	if c.Table != nil {
		details = append(details, tensor.Shape(c.Table).String())
	}
	text := kinds[c.Kind].name
	if details != nil {
		text += " (" + strings.Join(details, ", ") + ")"
	}
	if data != "" && c.Kind != Split {
		text += " of " + data
	}
	if c.label != "" {
		text += fmt.Sprintf(" labelled %q", c.label)
	}
	if c.line != "" {
		text += " at " + c.line
	}
	if c.matchLine {
		text += ", which WithSameLine demands of all"
	}
	if c.refusal != nil {
		text += fmt.Sprintf(", where %v", c.refusal)
	}
	return text
}

func (r *request) String() string {
	data := make([]string, len(r.buffers))
	for i := range r.buffers {
		data[i] = r.buffers[i].String()
	}
	return r.describe(strings.Join(data, ", "))
}

// disagreement says what each of the given members asked for.
func disagreement(ranks []int, asks []string) error {
	var distinct []string
	askers := map[string][]int{}
	for i, ask := range asks {
		if askers[ask] == nil {
			distinct = append(distinct, ask)
		}
		askers[ask] = append(askers[ask], ranks[i])
	}
	for i, ask := range distinct {
		distinct[i] = members(askers[ask]) + " asked for " + ask
	}
	return invalid.Argument("members must make the same, valid calls in the same order, but %s", strings.Join(distinct, "; "))
}

// members formats ranks as "member 3" or "members 0-2, 5".
func members(ranks []int) string {
	if len(ranks) == 1 {
		return fmt.Sprint("member ", ranks[0])
	}
	ranks = slices.Sorted(slices.Values(ranks))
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

func without(missing []int) string {
	if len(missing) == 0 {
		return ""
	}
	return ", still without " + members(missing)
}

func errDeparted(rank int, cause error) error {
	if cause == nil {
		return tensor.Errorf(tensor.Aborted, "member %d finished without making this call; all members must make the same calls", rank)
	}
	return tensor.Errorf(tensor.Aborted, "member %d failed: %w", rank, cause)
}
