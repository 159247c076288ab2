package logging

import (
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/plaintext"
	"github.com/lockstep/lockstep/internal/timeline"
)

// WriteTrace writes the devices' records as a timeline in Chrome's Trace Event Format, which Perfetto opens.
//
// Each device has a track, and further ones only where its own calls overlap. Within a collective, the time until the
// last of these devices' replicas entered it shows as a wait for that replica.
func WriteTrace(w io.Writer, devices ...*Device) error {
	if w == nil || slices.Contains(devices, nil) {
		return invalid.Argument("WriteTrace needs a writer, and devices that are not nil")
	}
	t := trace{origin: time.Now(), lastToArrive: map[meeting]*Entry{}, meetings: map[*Entry]meeting{}}
	records := make([][]Entry, len(devices))
	for i, d := range devices {
		records[i] = d.Record()
		slices.SortStableFunc(records[i], func(a, b Entry) int { return a.Start.Compare(b.Start) })
		t.survey(records[i])
	}
	out := timeline.NewWriter(w)
	for i, d := range devices {
		row := out.NewRow(plaintext.Of(label(d.name)))
		for j := range records[i] {
			t.addCall(row, &records[i][j])
		}
	}
	return out.Close()
}

// A meeting is one collective, as every replica names it.
type meeting struct {
	step  uint64
	index int
	nth   int // among the collectives of one call of a graph
}

// after returns the meeting of a device's next collective.
func (m meeting) after(e *Entry) meeting {
	if m.step == e.Step && m.index == e.Index {
		return meeting{e.Step, e.Index, m.nth + 1}
	}
	return meeting{e.Step, e.Index, 0}
}

// A trace holds what the devices' records say together.
type trace struct {
	origin       time.Time
	lastToArrive map[meeting]*Entry
	meetings     map[*Entry]meeting
}

func waitsForOthers(e *Entry) bool {
	if e.Kind != Op || e.Queued || e.declined() {
		return false
	}
	def, err := customdevice.LookupOp(e.Name)
	return err == nil && def.Collective
}

func (t *trace) survey(record []Entry) {
	if len(record) > 0 && record[0].Start.Before(t.origin) {
		t.origin = record[0].Start
	}
	latest := map[int]meeting{} // by replica
	for i := range record {
		e := &record[i]
		if !waitsForOthers(e) {
			continue
		}
		m := latest[e.Replica].after(e)
		if last := t.lastToArrive[m]; last == nil || e.Start.After(last.Start) {
			t.lastToArrive[m] = e
		}
		latest[e.Replica], t.meetings[e] = m, m
	}
}

func (t *trace) addCall(row *timeline.Row, e *Entry) {
	call := timeline.Span{Name: plaintext.Of(e.Name), Category: string(e.Kind), Start: e.Start.Sub(t.origin), Duration: e.Duration, Args: map[string]any{}}
	for _, detail := range e.details() {
		call.Args[detail.Key] = detail.Value.Any()
	}
	if !waitsForOthers(e) {
		row.Add(call)
		return
	}
	call.Category = "collective"
	last := t.lastToArrive[t.meetings[e]]
	if !last.Start.After(e.Start) {
		row.Add(call)
		return
	}
	waited := min(last.Start.Sub(e.Start), e.Duration)
	row.Add(call, timeline.Span{Name: fmt.Sprint("wait for replica ", last.Replica), Category: string(Wait), Start: call.Start, Duration: waited})
}
