package catalog

import (
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/shard"
	"github.com/lockstep/lockstep/tensor"
)

// A sharded value is a mirrored one of which each replica holds only some rows, as package shard divides them. An op gets such
// an operand whole, unless it is elementwise or its record has OnShards. Either way its results have the same bits.

// A ShardedCall is an op some of whose operands are sharded.
type ShardedCall struct {
	Attrs    Attrs
	Operands []Value // the per-device parts of those that are
	Sharded  []bool
	Replicas int
}

// ExpandOnShards writes what the op's OnShards does, and returns its results, or nil if the op needs its operands whole. A
// per-device value stands for the parts of a result that is mirrored.
func (op *Op) ExpandOnShards(e ir.Emitter, c ShardedCall) []Value {
	if op.OnShards == nil {
		return nil
	}
	c.Attrs = op.complete(c.Attrs)
	return op.OnShards(builder{e}, c)
}

// rowsOf returns how many rows each replica has of an operand.
func (c ShardedCall) rowsOf(operand int) []int {
	rows := make([]int, c.Replicas)
	for replica := range rows {
		rows[replica] = c.Operands[operand].ShapeOn(replica)[0]
	}
	return rows
}

func gatherOnShards(b builder, c ShardedCall) []Value {
	table, indices := c.Operands[0], c.Operands[1]
	if c.Sharded[1] || c.Attrs.Int("axis")%table.Rank() != 0 {
		return nil
	}
	rows := b.with("LookUp", Attrs{"rows": c.rowsOf(0)}, table, indices)
	if indices.Kind == ir.Mirrored {
		rows = b.with("Broadcast", Attrs{"root": 0}, rows)
	}
	return []Value{rows}
}

func pickRowsOnShards(b builder, c ShardedCall) []Value {
	table, indices := c.Operands[0], c.Operands[1]
	if c.Sharded[1] {
		return nil
	}
	inRange := b.namesRow(indices, startsOf(c.rowsOf(0))[c.Replicas])
	c.Attrs, c.Operands = Attrs{"axis": 0}, []Value{table, b.masked(inRange, indices)}
	return []Value{b.masked(b.asColumn(inRange, table), gatherOnShards(b, c)[0])}
}

// extremeOnShards is for Max and Min, whose order does not matter.
func extremeOnShards(op, reduction string) func(builder, ShardedCall) []Value {
	return func(b builder, c ShardedCall) []Value {
		if len(c.Attrs.Ints("axes")) > 0 {
			return nil
		}
		return []Value{b.allReduce(reduction, b.with(op, c.Attrs, c.Operands[0]))}
	}
}

func allFiniteOnShards(b builder, c ShardedCall) []Value {
	var common, own []Value // a replica's own values count only for itself
	for i, x := range c.Operands {
		if c.Sharded[i] || x.Kind == ir.Mirrored {
			common = append(common, x)
		} else {
			own = append(own, x)
		}
	}
	finite := b.cast(b.allReduce("min", b.cast(b.op("AllFinite", common...), tensor.Uint8)), tensor.Bool)
	if own != nil {
		finite = b.op("And", finite, b.op("AllFinite", own...))
	}
	return []Value{finite}
}

func blockSquaresOnShards(b builder, c ShardedCall) []Value {
	if c.Operands[1].Kind == ir.PerDevice || c.Attrs.Int("length") != shard.BlockLength(c.Operands[0].Shape()) {
		return nil
	}
	return []Value{b.op("AllGather", b.with("BlockSquares", c.Attrs, c.Operands...))}
}

// randomOnShards has each replica draw its own stretch of the sequence.
func randomOnShards(op string) func(builder, ShardedCall) []Value {
	return func(b builder, c ShardedCall) []Value {
		if c.Operands[0].Kind == ir.PerDevice || len(c.Attrs.Ints("offsets")) > 0 {
			return nil
		}
		return []Value{b.with(op, Attrs{"offsets": c.Operands[1].Offsets(c.Replicas)}, c.Operands...)}
	}
}
