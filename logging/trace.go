package logging

import (
	"bufio"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/plaintext"
)

// WriteTrace writes the devices' records as a timeline in Chrome's Trace Event Format, which Perfetto opens.
//
// Each device has a track, and further ones only where its own calls overlap. Within a collective, the time until the
// last of these devices' replicas entered it shows as a wait for that replica.
func WriteTrace(w io.Writer, devices ...*Device) error {
	if w == nil || slices.Contains(devices, nil) {
		return invalid.Argument("WriteTrace needs a writer, and devices that are not nil")
	}
	t := timeline{out: bufio.NewWriter(w), origin: time.Now(), lastToArrive: map[meeting]*Entry{}, meetings: map[*Entry]meeting{}}
	records := make([][]Entry, len(devices))
	for i, d := range devices {
		records[i] = d.Record()
		slices.SortStableFunc(records[i], func(a, b Entry) int { return a.Start.Compare(b.Start) })
		t.survey(records[i])
	}
	t.write(`{"displayTimeUnit":"ms","traceEvents":[` + "\n")
	t.emit(event{Name: "process_name", Phase: "M", Args: map[string]any{"name": "lockstep"}})
	for i, d := range devices {
		t.emitDevice(d, records[i])
	}
	t.write("]}\n")
	return cmp.Or(t.err, t.out.Flush())
}

// An event has its times in microseconds.
type event struct {
	Name     string         `json:"name"`
	Category string         `json:"cat,omitempty"`
	Phase    string         `json:"ph"`
	Start    float64        `json:"ts"`
	Duration *float64       `json:"dur,omitempty"`
	Process  int            `json:"pid"`
	Track    int            `json:"tid"`
	Args     map[string]any `json:"args,omitempty"`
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

type timeline struct {
	out            *bufio.Writer
	err            error
	origin         time.Time
	lastToArrive   map[meeting]*Entry
	meetings       map[*Entry]meeting
	tracks, events int
}

func waitsForOthers(e *Entry) bool {
	if e.Kind != Op || e.Queued || e.declined() {
		return false
	}
	def, err := customdevice.LookupOp(e.Name)
	return err == nil && def.Collective
}

func (t *timeline) survey(record []Entry) {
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

// emitDevice puts each call on the first of the device's tracks that is free, since those of one track must nest.
func (t *timeline) emitDevice(d *Device, record []Entry) {
	first, name := t.tracks+1, plaintext.Of(label(d.name))
	t.newTrack(name)
	freeFrom := []time.Time{t.origin}
	for i := range record {
		e := &record[i]
		track := slices.IndexFunc(freeFrom, func(free time.Time) bool { return !free.After(e.Start) })
		if track < 0 {
			track, freeFrom = len(freeFrom), append(freeFrom, time.Time{})
			t.newTrack(fmt.Sprintf("%s (%d)", name, track+1))
		}
		freeFrom[track] = e.Start.Add(e.Duration)
		t.emitCall(e, first+track)
	}
}

func (t *timeline) newTrack(name string) {
	t.tracks++
	t.emit(event{Name: "thread_name", Phase: "M", Track: t.tracks, Args: map[string]any{"name": name}})
	t.emit(event{Name: "thread_sort_index", Phase: "M", Track: t.tracks, Args: map[string]any{"sort_index": t.tracks}})
}

func (t *timeline) emitCall(e *Entry, track int) {
	call := t.span(plaintext.Of(e.Name), string(e.Kind), track, e.Start, e.Duration)
	call.Args = map[string]any{}
	for _, detail := range e.details() {
		call.Args[detail.Key] = detail.Value.Any()
	}
	if !waitsForOthers(e) {
		t.emit(call)
		return
	}
	call.Category = "collective"
	t.emit(call)
	if last := t.lastToArrive[t.meetings[e]]; last.Start.After(e.Start) {
		t.emit(t.span(fmt.Sprint("wait for replica ", last.Replica), string(Wait), track, e.Start, min(last.Start.Sub(e.Start), e.Duration)))
	}
}

func (t *timeline) span(name, category string, track int, start time.Time, duration time.Duration) event {
	microseconds := func(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
	return event{Name: name, Category: category, Phase: "X", Track: track, Start: microseconds(start.Sub(t.origin)), Duration: new(microseconds(duration))}
}

func (t *timeline) emit(e event) {
	if t.events++; t.events > 1 {
		t.write(",")
	}
	e.Process = 1
	t.err = cmp.Or(t.err, json.NewEncoder(t.out).Encode(e))
}

func (t *timeline) write(text string) { _, _ = t.out.WriteString(text) } // Flush reports a failure
