package catalog

import (
	"cmp"
	"context"
	"slices"

	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// A RowRole is an op's part in an update of some rows of a table.
type RowRole uint8

// The roles.
const (
	NamesRows RowRole = iota + 1 // it takes indices and their rows in any number of parts, and its last result names no row twice
	PicksRows                    // it takes a table and indices
	PutsRows                     // it takes a table, indices and rows
)

// rowOps serve row-sparse gradients. The number of rows that a step touches is not known until it runs, so they take as many
// indices as there could be, and pass over those that are out of range.
func rowOps() []Op {
	return []Op{
		{
			Name: "Coalesce", Operands: Variadic, FirstConstant: 1, DTypes: takes(numbers), Rows: NamesRows,
			Doc: "The other operands are rows, one for each element of the int64 vector a. The first result has the sum of those with " +
				"one index where that first occurs, and zeros elsewhere. The second is a with -1 in place of each repeat.",
			Shape: coalescedShapes,
			Kernel: func(ctx context.Context, _ ir.Site, _ Attrs, in, out []*tensor.Tensor) error {
				return kernel.Coalesce(ctx, out[0], out[1], in[0], in[1:])
			},
			Decompose: func(b builder, c Call) []Value {
				indices, rows := c.Operands[0], b.with("Concat", Attrs{"axis": 0}, c.Operands[1:]...)
				places := b.firstPlaces(indices)
				isFirst := b.op("Equal", places, b.with("Iota", Attrs{"length": indices.Shape()[0]}))
				sums := b.with("ScatterAdd", Attrs{"axis": 0}, b.fillLike(rows, 0), places, rows)
				return []Value{sums, b.op("Where", isFirst, indices, b.scalar(indices, -1))}
			},
		},
		fused(Op{
			Name: "PickRows", Operands: 2, FirstConstant: 1, Rows: PicksRows, OnShards: pickRowsOnShards,
			Doc:   "The rows of a at the int64 vector b, with zeros for an index that is out of range.",
			Shape: single(pickedRowsShape),
			Kernel: func(ctx context.Context, _ ir.Site, _ Attrs, in, out []*tensor.Tensor) error {
				return kernel.PickRows(ctx, out[0], in[0], in[1])
			},
		}, decomposePickRows),
		fused(Op{
			Name: "PutRows", Operands: 3, FirstConstant: 1, Rows: PutsRows,
			Doc: "a with the rows of c at the int64 vector b. An index that is out of range is passed over, and the last for a row stays.",
			Shape: single(func(attrs Attrs, in []Type) (Type, error) {
				want, err := pickedRowsShape(attrs, in)
				if err == nil && !want.Fits(in[2]) {
					err = invalid.Argument("the new rows are %v, but those indices pick %v from %v", in[2], want, in[0])
				}
				return in[0], err
			}),
			Kernel: func(ctx context.Context, _ ir.Site, _ Attrs, in, out []*tensor.Tensor) error {
				return kernel.PutRows(in[0].DType(), in[0].Shape()).Run(ctx, [][]byte{in[0].Bytes(), in[1].Bytes(), in[2].Bytes(), out[0].Bytes()})
			},
		}, decomposePutRows),
	}
}

func checkRowIndices(t Type) error {
	if t.DType != tensor.Int64 || t.Rank() != 1 {
		return invalid.Argument("the indices are %v; make them a vector of int64", t)
	}
	return nil
}

func pickedRowsShape(_ Attrs, in []Type) (Type, error) {
	if in[0].Rank() == 0 {
		return Type{}, invalid.Argument("a scalar has no rows; give it an axis with ops.ExpandDims")
	}
	return replaceAxis(in[0], 0, in[1].Shape()...), checkRowIndices(in[1])
}

func coalescedShapes(_ Attrs, in []Type) ([]Type, error) {
	if len(in) < 2 {
		return nil, invalid.Argument("the op takes indices, and their rows")
	}
	rows, err := concatenatedShape(Attrs{"axis": 0}, in[1:])
	if err = cmp.Or(err, checkRowIndices(in[0])); err != nil {
		return nil, err
	}
	if rows.Shape()[0] != in[0].Shape()[0] {
		return nil, invalid.Argument("the rows are %v, and the indices %v; give a row for each index", rows, in[0])
	}
	return []Type{rows, in[0]}, nil
}

// firstPlaces returns where each element of a vector first occurs. A sort keeps the order of equal elements, so each run of them
// begins with that one.
func (b builder) firstPlaces(x Value) Value {
	alongRows, length := Attrs{"axis": 0}, x.Shape()[0]
	if length == 0 {
		return x
	}
	order := b.with("ArgSort", Attrs{"axis": 0, "descending": false, "count": end}, x)
	sorted := b.with("Gather", alongRows, x, order)
	changes := b.cast(b.op("NotEqual", b.slice(sorted, 0, 1, end), b.slice(sorted, 0, 0, length-1)), tensor.Int64)
	runs := b.with("CumSum", Attrs{"axis": 0, "reverse": false}, b.with("Pad", Attrs{"axis": 0, "before": 1, "after": 0}, changes))
	begins := b.with("Concat", alongRows, b.fill(tensor.Int64, tensor.Shape{1}, 1), changes)
	zeros := b.fillLike(x, 0)
	firstOfRun := b.with("ScatterAddElements", alongRows, zeros, runs, b.op("Mul", order, begins))
	return b.with("ScatterElements", alongRows, zeros, order, b.with("Gather", alongRows, firstOfRun, runs))
}

func (b builder) namesRow(indices Value, rows int) Value {
	return b.op("And", b.op("LessEqual", b.scalar(indices, 0), indices), b.op("Less", indices, b.scalar(indices, float64(rows))))
}

// asColumn has a vector broadcast along the rows of a table.
func (b builder) asColumn(vector, table Value) Value {
	return b.reshape(vector, slices.Concat([]int{-1}, slices.Repeat([]int{1}, table.Rank()-1))...)
}

func decomposePickRows(b builder, in []Value) Value {
	table, indices := in[0], in[1]
	if table.Shape()[0] == 0 {
		return b.fill(table.DType, replaceAxis(table.Type, 0, indices.Shape()...).Shape(), 0)
	}
	inRange := b.namesRow(indices, table.Shape()[0])
	return b.masked(b.asColumn(inRange, table), b.with("Gather", Attrs{"axis": 0}, table, b.masked(inRange, indices)))
}

// decomposePutRows adds a spare row, for the indices that are out of range.
func decomposePutRows(b builder, in []Value) Value {
	table, indices, rows := in[0], in[1], in[2]
	within := b.op("Where", b.namesRow(indices, table.Shape()[0]), indices, b.scalar(indices, float64(table.Shape()[0])))
	each := b.with("BroadcastTo", Attrs{"shape": []int(rows.Shape())}, b.asColumn(within, table))
	longer := b.with("Pad", Attrs{"axis": 0, "before": 0, "after": 1}, table)
	return b.slice(b.with("ScatterElements", Attrs{"axis": 0}, longer, each, rows), 0, 0, -1)
}
