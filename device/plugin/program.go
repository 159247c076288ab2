package plugin

import (
	"runtime"
	"slices"
	"unsafe"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/dynlib"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// A program is a graph that the plug-in has compiled. It never changes.
type program struct {
	layout
	object   uintptr
	uploaded []customdevice.Buffer // the constants
	buffers  []uintptr             // the plug-in's names for those
}

func (d *device) compile(g *customdevice.Graph) (*program, error) {
	p := &program{layout: layOut(g)}
	var a arguments
	defer a.Unpin()
	described, ok := a.graph(g, &p.layout)
	if !ok {
		return nil, customdevice.ErrDeclined
	}
	s := &status{}
	p.object = dynlib.Call(d.functions.compile, d.object, uintptr(unsafe.Pointer(described)), uintptr(unsafe.Pointer(s)))
	if err := s.err(); err != nil {
		return nil, err
	}
	if p.object == 0 {
		return nil, tensor.Errorf(tensor.Internal, "the plug-in reported no failure, but compile returned NULL")
	}
	for _, t := range p.constants {
		b, buffer, err := d.upload(t)
		if err != nil {
			d.freeProgram(p)
			return nil, &customdevice.CallError{Call: customdevice.MethodUpload.String(), Device: d.name, Err: err}
		}
		p.uploaded = append(p.uploaded, b)
		p.buffers = append(p.buffers, buffer)
	}
	return p, nil
}

func (d *device) freeProgram(p *program) {
	dynlib.Call(d.functions.freeProgram, d.object, p.object)
	for _, b := range p.uploaded {
		d.table.Drop(b)
	}
}

// call runs a graph on the buffers of its inputs.
func (d *device) call(site *customdevice.Site, g *customdevice.Graph, buffers []uintptr) ([]customdevice.Buffer, error) {
	if len(buffers) != len(g.Inputs()) {
		return nil, invalid.Argument("the graph takes %d operands, not %d", len(g.Inputs()), len(buffers))
	}
	defer runtime.KeepAlive(g) // and with it the program
	p, err := d.programs.Get(g, d.compile)
	if err != nil {
		return nil, err
	}
	var a arguments
	defer a.Unpin()
	in, out := a.values(p.inputs), a.values(p.results)
	for i, buffer := range slices.Concat(buffers, p.buffers) {
		in[i].buffer = buffer
	}
	call := a.op(customdevice.OpCall, nil, in, out)
	from := origin{op: customdevice.OpCall, line: site.Line, program: p, graph: g}
	if err := d.enqueue(call, site, from); err != nil {
		return nil, err
	}
	f := newFailure()
	dynlib.Call(d.functions.run, d.object, p.object, uintptr(unsafe.Pointer(call)), uintptr(unsafe.Pointer(f)))
	err = f.err()
	if err != nil && f.code != declined {
		err = d.blame(site, from, f)
	}
	made, err := d.adopt(err, out, p.results)
	if err != nil {
		return nil, err
	}
	// Outputs may repeat, be inputs, or have other shapes, so each is a reference of its own.
	results := make([]customdevice.Buffer, len(g.Outputs()))
	for i, v := range g.Outputs() {
		number := p.numbers[v]
		if int(number) < len(in) {
			results[i] = d.table.Hold(in[number].buffer, g.Type(v))
		} else {
			results[i] = d.table.Hold(out[slices.Index(p.outputs, number)].buffer, g.Type(v))
		}
	}
	for _, b := range made {
		d.table.Drop(b)
	}
	return results, nil
}
