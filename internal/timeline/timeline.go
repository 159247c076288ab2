// Package timeline writes Chrome's Trace Event Format, which Perfetto opens.
package timeline

import (
	"bufio"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"time"
)

// A Span is something that took time. Its start counts from that of the timeline.
type Span struct {
	Name, Category  string
	Start, Duration time.Duration
	Args            map[string]any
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

// A Writer writes one timeline. It keeps its first error for [Writer.Close].
type Writer struct {
	out            *bufio.Writer
	err            error
	tracks, events int
}

// NewWriter starts a timeline.
func NewWriter(out io.Writer) *Writer {
	w := &Writer{out: bufio.NewWriter(out)}
	w.write(`{"displayTimeUnit":"ms","traceEvents":[` + "\n")
	w.emit(event{Name: "process_name", Phase: "M", Args: map[string]any{"name": "lockstep"}})
	return w
}

// Close ends the timeline, and leaves the underlying writer open.
func (w *Writer) Close() error {
	w.write("]}\n")
	return cmp.Or(w.err, w.out.Flush())
}

func (w *Writer) newTrack(name string) int {
	w.tracks++
	w.emit(event{Name: "thread_name", Phase: "M", Track: w.tracks, Args: map[string]any{"name": name}})
	w.emit(event{Name: "thread_sort_index", Phase: "M", Track: w.tracks, Args: map[string]any{"sort_index": w.tracks}})
	return w.tracks
}

func (w *Writer) emit(e event) {
	if w.events > 0 {
		w.write(",")
	}
	w.events++
	e.Process = 1
	w.err = cmp.Or(w.err, json.NewEncoder(w.out).Encode(e))
}

func (w *Writer) write(text string) { _, _ = w.out.WriteString(text) } // Flush reports a failure

// A Row is a named track, and further ones where its spans overlap, since those of one track must nest.
type Row struct {
	writer *Writer
	name   string
	tracks []track
}

type track struct {
	id       int
	freeFrom time.Duration
}

// NewRow adds a row below the others.
func (w *Writer) NewRow(name string) *Row {
	return &Row{writer: w, name: name, tracks: []track{{id: w.newTrack(name)}}}
}

// Add puts a span, and any that lie within it, on the first track that is free. Spans must come in order of their starts.
func (r *Row) Add(span Span, within ...Span) {
	i := slices.IndexFunc(r.tracks, func(t track) bool { return t.freeFrom <= span.Start })
	if i < 0 {
		i = len(r.tracks)
		r.tracks = append(r.tracks, track{id: r.writer.newTrack(fmt.Sprintf("%s (%d)", r.name, i+1))})
	}
	t := &r.tracks[i]
	t.freeFrom = span.Start + span.Duration
	r.writer.emit(span.on(t.id))
	for _, inner := range within {
		r.writer.emit(inner.on(t.id))
	}
}

func (s Span) on(track int) event {
	return event{Name: s.Name, Category: s.Category, Phase: "X", Track: track, Start: microseconds(s.Start), Duration: new(microseconds(s.Duration)), Args: s.Args}
}

func microseconds(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
