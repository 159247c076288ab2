package step

import (
	"hash/maphash"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/driver"
	"github.com/lockstep/lockstep/internal/ir"
)

// A resolved is an op that has been looked up by its name.
type resolved struct {
	def    *customdevice.OpDef
	record *catalog.Op
	hash   uint64
}

// builtIn never changes once the package is initialized.
var builtIn = func() map[string]*resolved {
	seed, table := maphash.MakeSeed(), map[string]*resolved{}
	for _, record := range catalog.All() {
		def, _ := customdevice.LookupOp(record.Name) // which has them all
		table[record.Name] = &resolved{def, record, maphash.String(seed, record.Name)}
	}
	return table
}()

// resolve returns the op and the attributes that devices are to get.
func resolve(name string, attrs customdevice.Attrs) (resolved, customdevice.Attrs, error) {
	op := builtIn[name]
	if op == nil || !op.record.Keep() {
		name, revised := catalog.Revise(name, ir.Attrs(attrs)) // for a twin
		def, err := customdevice.LookupOp(name)
		return resolved{def: def, record: catalog.Of(name)}, customdevice.Attrs(revised), err
	}
	if len(op.record.Optional) > 0 {
		name, revised := catalog.Revise(name, ir.Attrs(attrs))
		return *builtIn[name], customdevice.Attrs(revised), nil
	}
	return *op, attrs, nil
}

// An inference is one that has succeeded. It never changes, so ops share its results; a [driver.Executor] gives
// devices other than ours a copy.
type inference struct {
	def               *customdevice.OpDef
	attrs             customdevice.Attrs
	replicas          int
	operands, results []customdevice.Type
}

// inferences is a direct-mapped cache for the process, since each step of a job repeats the ops of the last.
var inferences [1 << 12]atomic.Pointer[inference]

// maxCachedOperands and maxCachedReplicas bound what an entry keeps alive.
const (
	maxCachedOperands = 4
	maxCachedReplicas = 64
)

// infer is [customdevice.OpDef.Infer]. Only built-in shape rules are known to depend on nothing but their arguments.
func (op *resolved) infer(attrs customdevice.Attrs, operands []customdevice.Type, replicas int) ([]customdevice.Type, error) {
	hash, hashable := ir.Attrs(attrs).Hash()
	if op.hash == 0 || !hashable || len(operands) > maxCachedOperands || replicas > maxCachedReplicas {
		return op.def.Infer(attrs, operands, replicas)
	}
	hash = ir.Mix(hash+op.hash, uint64(replicas))
	for _, t := range operands {
		hash = ir.Mix(hash, driver.IR(t).Hash())
	}
	slot := &inferences[hash%uint64(len(inferences))]
	known := slot.Load()
	if known != nil && known.def == op.def && known.replicas == replicas &&
		slices.EqualFunc(known.operands, operands, customdevice.Type.Equal) && known.attrs.Equal(attrs) {
		return known.results, nil
	}
	results, err := op.def.Infer(attrs, operands, replicas)
	if err == nil {
		slot.Store(&inference{op.def, maps.Clone(attrs), replicas, slices.Clone(operands), results})
	}
	return results, err
}
