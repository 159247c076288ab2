package logging

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/plaintext"
)

// A Total adds up one device's calls of one name.
type Total struct {
	Device   customdevice.Name
	Name     string
	Calls    int
	Declined int // of the calls
	Failed   int // of the calls
	Duration time.Duration
	Bytes    int64 // of the calls that succeeded
}

func (t *Total) add(n *note) {
	t.Calls++
	t.Duration += n.duration
	switch {
	case n.err == nil:
		t.Bytes += n.bytes
	case errors.Is(n.err, customdevice.ErrDeclined):
		t.Declined++
	default:
		t.Failed++
	}
}

// A Summary lists totals by device, and for each device from the most time to the least.
type Summary []Total

// Summarize adds up the devices' calls since they were made or reset, including those that the record has dropped.
func Summarize(devices ...*Device) Summary {
	var summary Summary
	for _, d := range devices {
		if d == nil {
			continue
		}
		first := len(summary)
		d.mu.Lock()
		for _, total := range d.totals {
			summary = append(summary, *total)
		}
		d.mu.Unlock()
		slices.SortFunc(summary[first:], func(a, b Total) int {
			return cmp.Or(cmp.Compare(b.Duration, a.Duration), cmp.Compare(a.Name, b.Name))
		})
	}
	return summary
}

// String formats the summary as a table.
func (s Summary) String() string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "DEVICE\tOP\tCALLS\tDECLINED\tFAILED\tTIME\tBYTES") // a strings.Builder cannot fail
	for _, t := range s {
		_, _ = fmt.Fprintf(table, "%s\t%s\t%d\t%d\t%d\t%v\t%d\n",
			plaintext.Of(label(t.Device)), plaintext.Of(t.Name), t.Calls, t.Declined, t.Failed, t.Duration.Round(time.Microsecond), t.Bytes)
	}
	_ = table.Flush()
	return text.String()
}
