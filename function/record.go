package function

import (
	"context"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/internal/txn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

func engine(s *ops.Scope) *step.Scope { return (*step.Scope)(s) }

// A value is an input or a node's result, and the recorder's buffer.
type value struct {
	typ   customdevice.Type
	id    int   // unique in its program
	maker *node // nil for an input
	key   any   // of an input: an argument, a step.Handle, a *txn.Cell or the step.RandomKey
}

func (v *value) Type() customdevice.Type { return v.typ }

// An argument is an input's key: its index.
type argument int

type node struct {
	def               *customdevice.OpDef
	record            *catalog.Op
	attrs             customdevice.Attrs
	operands, results []*value
	line              string
	recomputation     int // not 0 if it recomputes a value to save memory, and so is shared only with ops of that number
}

// A program is a graph that can still be changed.
type program struct {
	replicas  int
	networked bool // some replicas are in other processes
	values    int
	inputs    []*value
	nodes     []*node
	outputs   []*value
}

func (p *program) newNode(name string, attrs customdevice.Attrs, line string, operands []*value, results ...customdevice.Type) *node {
	def, _ := customdevice.LookupOp(name) // ops has found it, or it is built in
	n := &node{def: def, record: catalog.Of(name), attrs: attrs, operands: operands, line: line}
	for _, t := range results {
		p.values++
		n.results = append(n.results, &value{typ: t, id: p.values, maker: n})
	}
	return n
}

// A recorder is the device of a traced step. The step's mutex guards it.
type recorder struct {
	customdevice.Base
	program
	form          form
	imported      map[any]*value
	recomputation int // of the next node

	draws    uint64
	returned []bool // which of the body's results are not zero Handles
	assigned []*txn.Cell
	sharded  []shardedOutput
}

// A shardedOutput is one of a graph that is the parts of a sharded value.
type shardedOutput struct {
	index int
	whole customdevice.Type
}

func (r *recorder) Name() customdevice.Name { return r.form.Device.Name() }

func (r *recorder) Import(key any, t customdevice.Type) customdevice.Buffer {
	if r.imported[key] == nil {
		r.values++
		r.imported[key] = &value{typ: t, id: r.values, key: key}
		r.inputs = append(r.inputs, r.imported[key])
	}
	return r.imported[key]
}

func (r *recorder) MarkRecomputed(recomputation int) { r.recomputation = recomputation }

func (r *recorder) Upload(ctx context.Context, site customdevice.Site, t *tensor.Tensor) (customdevice.Buffer, error) {
	own, err := constantCopy(t)
	if err != nil {
		return nil, err
	}
	op := customdevice.Op{Name: customdevice.OpConst, Attrs: customdevice.Attrs{"value": own}, Results: []customdevice.Type{customdevice.TypeOf(t)}}
	results, err := r.Execute(ctx, site, op, nil)
	return results[0], err
}

func (*recorder) Download(context.Context, customdevice.Site, customdevice.Buffer) (*tensor.Tensor, error) {
	return nil, ErrUntraceable // ops refuses first, and says more
}

func (r *recorder) Execute(_ context.Context, site customdevice.Site, op customdevice.Op, operands []customdevice.Buffer) (results []customdevice.Buffer, _ error) {
	in := make([]*value, len(operands))
	for i, operand := range operands {
		in[i] = operand.(*value)
	}
	n := r.newNode(op.Name, op.Attrs, site.Line, in, op.Results...)
	n.recomputation, r.recomputation = r.recomputation, 0
	r.nodes = append(r.nodes, n)
	for _, v := range n.results {
		results = append(results, v)
	}
	return results, nil
}

// record runs the body for its ops. The outputs are its results, and then the values that it assigns.
func record(ctx context.Context, caller *ops.Scope, body Body, f form) (r *recorder, err error) {
	r = &recorder{program: program{replicas: customdevice.Replicas(f.Device), networked: driver.IsNetworked(f.Device)}, form: f, imported: map[any]*value{}}
	r.draws, err = engine(caller).Record(ctx, f.Setting, r, func(inner *step.Scope) {
		s := (*ops.Scope)(inner)
		traced := make([]ops.Handle, len(f.types))
		for i, t := range f.types {
			switch first := f.firsts[i]; {
			case first < i:
				traced[i] = traced[first]
			case f.sharded[i]:
				traced[i] = ops.Handle(inner.ImportSharded(argument(i), t))
			case t.DType != 0:
				traced[i] = ops.Handle(inner.Import(argument(i), t))
			}
		}
		var outputs []ops.Handle
		for _, h := range body(s, traced) {
			r.returned = append(r.returned, !h.IsZero())
			if !h.IsZero() {
				outputs = append(outputs, s.Keep(ops.Apply(s, customdevice.OpAlias, nil, h))) // which captures one from outside
			}
		}
		var values []step.Handle
		r.assigned, values = txn.Assignments(inner)
		for i, h := range append(step.Handles(outputs), values...) {
			if s.Err() == nil {
				r.outputs = append(r.outputs, h.Recorded().(*value))
			}
			if h.Sharded() {
				r.sharded = append(r.sharded, shardedOutput{i, h.Type()})
			}
		}
	})
	return r, err
}
