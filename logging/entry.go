package logging

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/plaintext"
)

// A Kind says what an entry records.
type Kind string

// The kinds of entry.
const (
	CopyIn  Kind = "copy in"
	CopyOut Kind = "copy out"
	Op      Kind = "op"
	Wait    Kind = "wait" // only around a device that queues
)

// An Entry records one call. It holds none of the call's data.
type Entry struct {
	Device            customdevice.Name
	Kind              Kind
	Name              string // of the op, or else of the device's method
	Attrs             customdevice.Attrs
	Operands, Results []customdevice.Type
	Bytes             int64
	Step              uint64
	Index             int // of the call, in its step
	Replica           int
	Line              string

	Start    time.Time
	Duration time.Duration
	// Queued says that the call only queued the work. Duration is then the time that took, and a failure of the work
	// shows on the entry that waits for it.
	Queued bool
	Err    error
}

func kindOf(call *customdevice.Call) Kind {
	switch {
	case call.Method == customdevice.MethodUpload || call.Op.Name == customdevice.OpTransfer:
		return CopyIn
	case call.Method == customdevice.MethodDownload || call.Op.Name == customdevice.OpUnwrap:
		return CopyOut
	case call.Method == customdevice.MethodWait:
		return Wait
	}
	return Op
}

// String formats what was called on one line, as Sum{axes=[0]}(float32[2,3]) -> float32[3].
func (e Entry) String() string {
	text := plaintext.Of(e.Name)
	if len(e.Attrs) > 0 {
		text += "{" + plaintext.Of(e.Attrs.String()) + "}"
	}
	text += "(" + list(e.Operands) + ")"
	if len(e.Results) > 0 {
		text += " -> " + list(e.Results)
	}
	if e.declined() {
		text += " declined"
	} else if e.Err != nil {
		text += fmt.Sprintf(" failed: %q", e.Err)
	}
	return text
}

func list(types []customdevice.Type) string {
	names := make([]string, len(types))
	for i, t := range types {
		names[i] = t.String()
	}
	return strings.Join(names, ", ")
}

// declined reports whether the device left the op to fallback, which is no failure.
func (e *Entry) declined() bool { return e.Err != nil && errors.Is(e.Err, customdevice.ErrDeclined) }

// details are what the log and the timeline say of a call, besides its device, name and time.
func (e *Entry) details() []slog.Attr {
	details := []slog.Attr{slog.Uint64("step", e.Step), slog.Int("replica", e.Replica), slog.Int64("bytes", e.Bytes)}
	addText := func(key, text string) {
		if text != "" {
			details = append(details, slog.String(key, text))
		}
	}
	addText("attrs", e.Attrs.String())
	addText("operands", list(e.Operands))
	addText("results", list(e.Results))
	addText("line", e.Line)
	if e.Queued {
		details = append(details, slog.Bool("queued", true))
	}
	if e.declined() {
		details = append(details, slog.Bool("declined", true))
	} else if e.Err != nil {
		addText("error", e.Err.Error())
	}
	return details
}

// log keeps names out of the message, which is the one part that not every handler quotes.
func (e *Entry) log(ctx context.Context, logger *slog.Logger) {
	level := slog.LevelInfo
	if e.Err != nil && !e.declined() {
		level = slog.LevelError
	}
	if logger.Enabled(ctx, level) {
		first := []slog.Attr{slog.String("device", label(e.Device)), slog.String("name", e.Name), slog.Duration("duration", e.Duration)}
		logger.LogAttrs(ctx, level, string(e.Kind), append(first, e.details()...)...)
	}
}

// label is a device's name, without the task if that is the local one.
func label(name customdevice.Name) string {
	if driver.SameTask(name, customdevice.LocalName("", 0)) {
		return name.Short()
	}
	return name.String()
}
