package logging

import (
	"fmt"
	"strings"
	"time"

	"github.com/lockstep/lockstep/customdevice"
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
	Kind              Kind
	Name              string // of the op, or else of the device's method
	Attrs             customdevice.Attrs
	Operands, Results []customdevice.Type
	Bytes             int64
	Step              uint64
	Replica           int
	Line              string

	Start    time.Time
	Duration time.Duration
	// Queued says that the call only queued the work. Duration is then the time that took, and a failure of the work
	// shows on the entry that waits for it.
	Queued bool
	Err    error
}

func entryOf(call customdevice.Call) Entry {
	e := Entry{
		Kind: kindOf(call), Name: call.Name(), Attrs: call.Op.Attrs, Results: call.Op.Results, Bytes: call.Bytes(),
		Replica: call.Site.Replica, Line: call.Site.Line, Operands: make([]customdevice.Type, len(call.Operands)),
	}
	if step := call.Site.Step; step != nil {
		e.Step = step.ID()
	}
	for i, operand := range call.Operands {
		e.Operands[i] = operand.Type()
	}
	return e
}

func kindOf(call customdevice.Call) Kind {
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
	text := e.Name
	if len(e.Attrs) > 0 {
		text += "{" + e.Attrs.String() + "}"
	}
	text += "(" + list(e.Operands) + ")"
	if len(e.Results) > 0 {
		text += " -> " + list(e.Results)
	}
	if e.Err != nil {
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
