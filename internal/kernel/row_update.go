package kernel

import (
	"context"

	"github.com/lockstep/lockstep/internal/memory"
	"github.com/lockstep/lockstep/tensor"
)

// PickRows sets out to the rows of a table at some int64 indices, and to zeros for an index that is out of range.
func PickRows(ctx context.Context, out, table, indices *tensor.Tensor) error {
	ids, rows := elements[int64](indices), int64(table.Shape()[0])
	size := len(out.Bytes()) / max(len(ids), 1)
	return inParts(ctx, out.DType(), len(ids), out.Len()*elementCost, func(_ *workspace, _, start, stop int) {
		for i := start; i < stop; i++ {
			if row := out.Bytes()[i*size:][:size]; 0 <= ids[i] && ids[i] < rows {
				copy(row, table.Bytes()[int(ids[i])*size:])
			} else {
				clear(row)
			}
		}
	})
}

// A RowUpdate replaces some rows of tables of one shape, in place if it is given the same memory for a table and its result.
// A chain may compute the new rows from the old. It takes a few rows at a time, so each is read and written while in the cache.
type RowUpdate struct {
	Indices     int // the array of int64 that names the rows. One that is out of range is passed over.
	Rows, Width int // of each table; the width is in elements
	// Distinct promises that no row is named twice. Without it the chain may read no table, and the last for a row stays.
	Distinct bool

	Operands []RowOperand
	Chain    Chain // its arrays are the operands, and its length is not used
	Puts     []Put
}

// A RowOperand gives a chain some elements for each index.
type RowOperand struct {
	Source RowSource
	Array  int
	DType  tensor.DType
}

// A RowSource says where an operand has the row for an index.
type RowSource uint8

// The sources.
const (
	Computed RowSource = iota // the chain writes it, and there is no array
	Scalar                    // one element stands for all
	InTurn                    // the array has a row for each index
	AtIndex                   // the array is a table
)

// A Put makes one result: the array Table with the rows of an operand.
type Put struct{ Result, Table, Operand int }

// PutRows returns the update whose arrays are a table, the indices, their new rows and the result.
func PutRows(dtype tensor.DType, table tensor.Shape) *RowUpdate {
	return &RowUpdate{
		Indices: 1, Rows: table[0], Width: table[1:].Len(),
		Operands: []RowOperand{{InTurn, 2, dtype}}, Puts: []Put{{Result: 3, Table: 0, Operand: 0}},
	}
}

// Run does the update. It stops when ctx ends.
func (u *RowUpdate) Run(ctx context.Context, arrays [][]byte) error {
	if u.Rows*u.Width == 0 {
		return nil
	}
	for _, put := range u.Puts {
		if result, table := arrays[put.Result], arrays[put.Table]; &result[0] != &table[0] {
			copyInParts(ctx, result, table)
		}
	}
	ids := cast[int64](arrays[u.Indices])
	cost := 0 // which keeps the rows in order
	if u.Distinct {
		cost = len(ids) * u.Width * len(u.Operands) * elementCost
	}
	return inParts(ctx, tensor.Uint8, len(ids), cost, func(w *workspace, _, start, stop int) {
		b := u.newBatch(w, arrays)
		for turn := start; turn < stop && ctx.Err() == nil; {
			turn = b.fill(ids[:stop], turn)
			b.run()
		}
	})
}

// A rowBatch is the rows that one core is working on.
type rowBatch struct {
	*RowUpdate
	arrays      [][]byte
	operands    [][]byte
	chain       Chain
	turns, rows []int // of each, among the indices and in the tables
}

// batchElements is enough for the cache misses of a batch's rows to overlap.
const batchElements = 2 * MaxPeriod

func (u *RowUpdate) newBatch(w *workspace, arrays [][]byte) *rowBatch {
	count := ceilDiv(batchElements, u.Width)
	places := cast[int](w.area(forEdge, 2*8*count))
	b := &rowBatch{RowUpdate: u, arrays: arrays, chain: u.Chain, turns: places[:0:count], rows: places[count:count]}
	length := roundUp(count*u.Width, memory.Alignment)
	room := w.area(forLeft, len(u.Operands)*length*tensor.Float64.Size())
	for _, o := range u.Operands {
		if o.Source == Scalar {
			b.operands = append(b.operands, arrays[o.Array])
			continue
		}
		size := length * o.DType.Size()
		b.operands, room = append(b.operands, room[:size]), room[size:]
	}
	return b
}

// fill takes the next indices that are in range, and returns the turn after them.
func (b *rowBatch) fill(ids []int64, turn int) int {
	b.turns, b.rows = b.turns[:0], b.rows[:0]
	for ; turn < len(ids) && len(b.turns) < cap(b.turns); turn++ {
		if id := ids[turn]; 0 <= id && id < int64(b.Rows) {
			b.turns, b.rows = append(b.turns, turn), append(b.rows, int(id))
		}
	}
	return turn
}

func (b *rowBatch) run() {
	for i, o := range b.Operands {
		switch size := b.Width * o.DType.Size(); o.Source {
		case InTurn:
			GatherRows(b.operands[i], b.arrays[o.Array], b.turns, size)
		case AtIndex:
			GatherRows(b.operands[i], b.arrays[o.Array], b.rows, size)
		}
	}
	b.chain.Length = len(b.rows) * b.Width
	b.chain.runSpan(b.operands, MaxPeriod, 0, b.chain.Length, nil)
	for _, put := range b.Puts {
		size, result, rows := b.Width*b.Operands[put.Operand].DType.Size(), b.arrays[put.Result], b.operands[put.Operand]
		for i, row := range b.rows {
			copy(result[row*size:][:size], rows[i*size:])
		}
	}
}
