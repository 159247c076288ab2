package collective

import (
	"context"

	"github.com/lockstep/lockstep/internal/ccl"
)

// A Report says what each member of the outermost group is doing.
type Report []Status

// A Status says what one member is doing.
type Status struct {
	Rank    int      `json:"rank"`
	Waiting []string `json:"waiting,omitempty"` // the calls that it is in; none if it is running its own code
	Last    string   `json:"last,omitempty"`    // the last call that it finished
	Gone    string   `json:"gone,omitempty"`    // why it has left, or cannot be asked
}

// Report returns what each member is waiting in, and what it did last. It can be called from any goroutine at any
// time. Over a transport it asks the other members, and waits for them up to a second, or until ctx ends.
func (c *Comm) Report(ctx context.Context) Report {
	var report Report
	for _, status := range c.engine().Report(ctx) {
		report = append(report, Status(status))
	}
	return report
}

// String formats one line for each member.
func (r Report) String() string {
	report := make(ccl.Report, len(r))
	for i, status := range r {
		report[i] = ccl.Status(status)
	}
	return report.String()
}
