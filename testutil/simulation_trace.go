package testutil

import (
	"cmp"
	"fmt"
	"io"
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/timeline"
)

// WriteTrace writes a timeline in Chrome's Trace Event Format, which Perfetto opens. Each rank has a track for its
// compute and marks, and a track that shows each of its messages from Send to arrival. Events that overlap get extra
// tracks.
func (s *Simulation) WriteTrace(w io.Writer) error {
	if w == nil {
		return invalid.Argument("WriteTrace needs a writer that is not nil")
	}
	sent := make([][]*message, len(s.ranks))
	for _, m := range s.network.arrived {
		sent[m.from] = append(sent[m.from], m)
	}
	out := timeline.NewWriter(w)
	for rank, r := range s.ranks {
		addRow(out, fmt.Sprintf("rank %d compute", rank), r.spans())
		addRow(out, fmt.Sprintf("rank %d messages", rank), messageSpans(sent[rank]))
	}
	return out.Close()
}

func addRow(out *timeline.Writer, name string, spans []timeline.Span) {
	slices.SortStableFunc(spans, func(a, b timeline.Span) int { return cmp.Compare(a.Start, b.Start) })
	row := out.NewRow(name)
	for _, span := range spans {
		row.Add(span)
	}
}

// spans lists the marks first, so that one needs no track of its own beside work that starts with it.
func (r *Rank) spans() (spans []timeline.Span) {
	for _, m := range r.marks {
		spans = append(spans, timeline.Span{Name: m.name, Category: "mark", Start: m.at})
	}
	for _, w := range r.work {
		spans = append(spans, timeline.Span{Name: w.name, Category: "compute", Start: w.start, Duration: w.duration})
	}
	return spans
}

func messageSpans(messages []*message) (spans []timeline.Span) {
	for _, m := range messages {
		spans = append(spans, timeline.Span{
			Name:     fmt.Sprint("to rank ", m.to),
			Category: "message",
			Start:    m.sent,
			Duration: m.arrived - m.sent,
			Args:     map[string]any{"bytes": m.size},
		})
	}
	return spans
}
