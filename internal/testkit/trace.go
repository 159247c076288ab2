package testkit

import (
	"bytes"
	"encoding/json"
	"math"
	"slices"
	"testing"
)

// A Span is a complete event of a trace, with its times in nanoseconds.
type Span struct {
	Name, Category string
	Start, End     int64
	Args           map[string]any
}

// Overlaps reports whether the spans share a moment.
func (s Span) Overlaps(other Span) bool { return s.Start <= other.End && other.Start <= s.End }

// ReadTrace holds a file to Chrome's Trace Event Format, and returns its spans by the name of their track.
func ReadTrace(t testing.TB, data []byte) map[string][]Span {
	t.Helper()
	var file struct {
		DisplayTimeUnit string `json:"displayTimeUnit"`
		Events          []struct {
			Name, Cat, Ph string
			Ts, Dur       *float64
			Pid, Tid      *int
			Args          map[string]any
		} `json:"traceEvents"`
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	OK(t, decoder.Decode(&file))
	if unit := file.DisplayTimeUnit; unit != "ms" && unit != "ns" {
		t.Fatalf("the display unit is %q", unit)
	}
	names, tracks, open := map[int]string{}, map[string][]Span{}, map[int][]Span{}
	for i, e := range file.Events {
		switch {
		case e.Pid == nil || e.Tid == nil || e.Ts == nil || e.Name == "":
			t.Fatalf("event %d lacks a field: %+v", i, e)
		case e.Ph == "M" && e.Name == "thread_name":
			names[*e.Tid] = e.Args["name"].(string)
		case e.Ph == "M" && (e.Name == "process_name" && e.Args["name"] != nil || e.Name == "thread_sort_index" && e.Args["sort_index"] != nil):
		case e.Ph != "X" || e.Dur == nil || *e.Dur < 0 || *e.Ts < 0 || names[*e.Tid] == "":
			t.Fatalf("event %d is neither metadata nor a complete event on a named track: %+v", i, e)
		default:
			start := int64(math.Round(*e.Ts * 1000))
			s := Span{e.Name, e.Cat, start, start + int64(math.Round(*e.Dur*1000)), e.Args}
			around := slices.DeleteFunc(open[*e.Tid], func(o Span) bool { return o.End <= s.Start })
			if slices.ContainsFunc(around, func(o Span) bool { return o.Start > s.Start || o.End < s.End }) {
				t.Fatalf("event %d does not nest in those before it: %+v and %+v", i, s, around)
			}
			open[*e.Tid], tracks[names[*e.Tid]] = append(around, s), append(tracks[names[*e.Tid]], s)
		}
	}
	return tracks
}
