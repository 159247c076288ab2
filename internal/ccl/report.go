package ccl

import (
	"context"
	"fmt"
	"log/slog"
	"strings"

	"github.com/lockstep/lockstep/tensor"
)

// A Report says what each member of the outermost group is doing.
type Report []Status

// A Status says what one member is doing. It converts to collective.Status, and its JSON is part of the protocol.
type Status struct {
	Rank    int      `json:"rank"`
	Waiting []string `json:"waiting,omitempty"` // the calls that it is in; none if it is running its own code
	Last    string   `json:"last,omitempty"`    // the last call that it finished
	Gone    string   `json:"gone,omitempty"`    // why it has left, or cannot be asked
}

// Report returns what each member is waiting in, and what it did last. Any goroutine may call it at any time.
func (c *Comm) Report(ctx context.Context) Report {
	if !c.valid() || ctx == nil {
		return nil
	}
	return c.member.backend.report(ctx)
}

// LastFailure returns the error of the member's latest call, in any group.
func (c *Comm) LastFailure() error {
	c.member.mu.Lock()
	defer c.member.mu.Unlock()
	if c.member.last == nil {
		return nil
	}
	return c.member.last.err
}

// String formats one line for each member.
func (r Report) String() string {
	lines := make([]string, len(r))
	for i, s := range r {
		state := "is running its own code"
		if s.Gone != "" {
			state = s.Gone
		} else if s.Waiting != nil {
			state = "waits in " + strings.Join(s.Waiting, " and in ")
		}
		lines[i] = fmt.Sprintf("member %d %s", s.Rank, state)
		if s.Last != "" {
			lines[i] += "; its last call was " + s.Last
		}
	}
	return strings.Join(lines, "\n")
}

func (m *member) status() Status {
	m.mu.Lock()
	defer m.mu.Unlock()
	s := Status{Rank: m.rank, Last: m.last.String()}
	for _, ms := range m.active {
		s.Waiting = append(s.Waiting, ms.current.String())
	}
	if m.left {
		s.Gone = goneBecause(m.cause)
	}
	return s
}

func goneBecause(cause error) string {
	if cause == nil {
		return "has finished"
	}
	return fmt.Sprintf("has failed (%v)", cause)
}

func (s *summary) String() string {
	var data, outcome string
	if s == nil {
		return ""
	}
	if s.dtype != 0 {
		data = fmt.Sprintf("%v[%d]", s.dtype, s.length)
	}
	if s.err != nil {
		outcome = fmt.Sprintf(", which failed with %v", tensor.CodeOf(s.err))
	}
	return s.describe(data) + outcome
}

func (ms *membership) warn(ctx context.Context, missing []int, report Report) {
	logger := ms.member.logger
	if logger == nil {
		logger = slog.Default()
	}
	logger.WarnContext(ctx, "a collective is stalled", "member", ms.member.rank, "call", ms.current.String(),
		"waited", ms.member.stall, "missing", missing, "report", report.String())
}
