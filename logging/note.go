package logging

import (
	"slices"
	"time"

	"github.com/lockstep/lockstep/customdevice"
)

// recentSignatures is the length of the longest step whose calls all find their signature again.
const recentSignatures = 1024

// A note is an entry as the record keeps it. Steps repeat their calls, so notes share what is large and full of
// pointers: otherwise scanning the record would cost the garbage collector more than recording costs the device.
type note struct {
	*signature
	step            uint64
	index, replica  int
	start, duration time.Duration // start is from the device's origin
	ran             bool          // the work is done, even on a device that queues
	err             error
}

type signature struct {
	kind              Kind
	name, line        string
	attrs             customdevice.Attrs
	operands, results []customdevice.Type
	bytes             int64
}

func (s *signature) describes(call *customdevice.Call) bool {
	return s != nil && s.name == call.Name() && s.line == call.Site.Line && s.attrs.Equal(call.Op.Attrs) &&
		slices.EqualFunc(s.results, call.Op.Results, customdevice.Type.Equal) &&
		slices.EqualFunc(s.operands, call.Operands, func(t customdevice.Type, b customdevice.Buffer) bool { return t.Equal(b.Type()) })
}

// noteOf starts the note of a call that is about to be made.
func (d *Device) noteOf(call *customdevice.Call) note {
	recent := &d.recent[uint(call.Site.Index)%recentSignatures]
	n := note{signature: recent.Load(), index: call.Site.Index, replica: call.Site.Replica}
	if !n.describes(call) {
		n.signature = &signature{kind: kindOf(call), name: call.Name(), line: call.Site.Line, attrs: call.Op.Attrs, results: call.Op.Results, bytes: call.Bytes()}
		for _, operand := range call.Operands {
			n.operands = append(n.operands, operand.Type())
		}
		recent.Store(n.signature)
	}
	if step := call.Site.Step; step != nil {
		n.step = step.ID()
	}
	n.start = time.Since(d.origin)
	return n
}

func (d *Device) entryOf(n *note) Entry {
	return Entry{
		Device: d.name, Kind: n.kind, Name: n.name, Attrs: n.attrs, Operands: n.operands, Results: n.results, Bytes: n.bytes,
		Step: n.step, Index: n.index, Replica: n.replica, Line: n.line,
		Start: d.origin.Add(n.start), Duration: n.duration, Queued: d.queued && !n.ran && (n.kind == CopyIn || n.kind == Op), Err: n.err,
	}
}
