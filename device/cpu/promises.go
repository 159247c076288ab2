package cpu

import (
	"context"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/compile"
)

// promiseUpdates makes the promises. If it is plain by now that an update will need memory, it takes that: so a step that is
// short of it fails, and not the step after.
func (v *invocation) promiseUpdates(ctx context.Context) error {
	if len(v.Updates) == 0 {
		return nil
	}
	v.promises = map[int]*promise{}
	var all []*pending
	for _, u := range v.Updates {
		all = append(all, v.newPending(u))
	}
	for _, p := range all {
		if err := p.setAside(p.assign(func(input int) bool { return v.willBeFree(p.Inputs[input]) })); err != nil {
			return dueTo(p.Member, err)
		}
		if timer := v.calls[0].Site.Timer; timer != nil { // which is to see all the work
			if err := p.run(ctx); err != nil {
				return err
			}
			timer.Ran(v.graph, p.Nodes...)
		}
	}
	return nil
}

func (v *invocation) newPending(u *compile.Update) *pending {
	inputs, outputs := make([]contents, len(u.Inputs)), make([]customdevice.Type, len(u.Outputs))
	for input, i := range u.Inputs {
		inputs[input] = v.contentsOf(i)
		if inputs[input].block == nil {
			inputs[input].tensor = v.Storages[i].Constant
		}
	}
	for output, i := range u.Outputs {
		outputs[output] = v.Types[v.Storages[i].Slot]
	}
	p := newPending(u, v.poolOf(u.Member), v.union.threads, inputs, outputs)
	for output, i := range u.Outputs {
		v.promises[i] = &p.promises[output]
	}
	return p
}

// willBeFree reports whether one update will hold the only reference to a storage's block, once the call has returned and
// its step has committed. Of the operands, only a variable that is assigned lets go then.
func (v *invocation) willBeFree(storage int) bool {
	s, b := &v.Storages[storage], v.contentsOf(storage).block
	if !s.Input() {
		return b.references.Load() == 2 && !s.Returned
	}
	others := b.references.Load() - 1
	var promises []*promise
	for _, call := range v.calls {
		switch operand := call.Operands[s.Operand].(*buffer); {
		case operand.block == b:
			others--
		case operand.promise != nil && operand.promise.block == b:
			promises = append(promises, operand.promise)
		}
	}
	if len(promises) > 0 && int(promises[0].references.Load()) == len(promises) {
		others--
	}
	return others == 0 && s.Retires && !s.Returned
}

// putsRowsLater reports whether an op outside a graph gives a large table new rows. Its result is then a promise too, so that an
// eager step does not copy the table.
func putsRowsLater(record *catalog.Op, operands []customdevice.Buffer, results []customdevice.Type) bool {
	return record.Rows == catalog.PutsRows && len(operands) == 3 && len(results) == 1 && results[0].Len(1)*results[0].DType.Size() >= compile.LargeBytes
}

// promiseRows returns each member's result of such an op, given the first member's operands.
func (u *union) promiseRows(ctx context.Context, operands []customdevice.Buffer, table customdevice.Type) (results [][]customdevice.Buffer, err error) {
	if ctx, err = u.begin(ctx); err != nil {
		return nil, err
	}
	inputs := make([]contents, len(operands))
	for i, b := range operands {
		if inputs[i], err = u.members[0].open(ctx, b); err != nil {
			return nil, err
		}
	}
	p := newPending(compile.LoneRowUpdate(table), u.pool, u.threads, inputs, []customdevice.Type{table})
	defer p.promises[0].release()
	// Who else holds the table is not known here, but one that can never be written is.
	if err := p.setAside(p.assign(func(int) bool { return true })); err != nil {
		return nil, err
	}
	for _, d := range u.members {
		results = append(results, []customdevice.Buffer{d.referToPromise(&p.promises[0], table)})
	}
	return results, nil
}

func (d *Device) promiseRows(ctx context.Context, operands []customdevice.Buffer, table customdevice.Type) ([]customdevice.Buffer, error) {
	results, err := d.alone.promiseRows(ctx, operands, table)
	if err != nil {
		return nil, err
	}
	return results[0], nil
}
