package nn

import (
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/internal/sharded"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// shardedVariable makes one of which each process reads or computes only its own rows, with the values that the whole would have.
func (b *Builder) shardedVariable(name string, initialize Initializer, whole customdevice.Type, options ...variable.Option) *variable.Variable {
	start, stop := sharded.OwnRows(b.device, whole.Shape())
	own, err := b.source.read(b.ctx, name, b.mayBeNew, nil, func(w *variable.Weights) (*tensor.Tensor, error) {
		return sharded.RowsOf(w)(name, whole, start, stop)
	})
	if err != nil {
		b.failInAll(name, err)
		return nil
	}
	if own != nil {
		memory.Donate(own, len(own.Bytes()))
		return b.add(name, sharded.First{Whole: whole, Own: own}, options...)
	}
	first, err := b.initializedInShards(name, initialize, whole, stop-start)
	if err != nil {
		b.err = fmt.Errorf("parameter %q: %w", name, err)
		return nil
	}
	defer first.Release()
	return b.add(name, first, options...)
}

// initializedInShards runs an initializer on the device. Random draws and elementwise ops leave its zeros sharded.
func (b *Builder) initializedInShards(name string, initialize Initializer, whole customdevice.Type, rows int) (first ops.Handle, err error) {
	err = ops.Run(b.ctx, b.device, func(s *ops.Scope) error {
		zeros, err := tensor.Zeros(whole.DType, slices.Concat([]int{rows}, whole.Shape()[1:])...)
		if err != nil {
			return err
		}
		memory.Donate(zeros, len(zeros.Bytes()))
		value := sharded.Place(s, whole, zeros)
		if initialize != nil {
			value = initialize(s, value)
		}
		first = s.Keep(ops.Copy(s, value))
		return nil
	}, b.seedFor(name))
	return first, err
}
