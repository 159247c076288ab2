package parquet

import (
	"errors"
	"math"
	"math/big"
	"strings"
	"time"

	"github.com/parquet-go/parquet-go/deprecated"
	"github.com/parquet-go/parquet-go/format"
	"github.com/x448/float16"

	"github.com/lockstep/lockstep/dataset/internal/table"
)

// A leaf says how a column's values are stored, and what they mean.
type leaf struct {
	index    int // among the chunks of a row group
	physical format.Type
	size     int // of a value, or 0 if that varies
	cell     conversion

	// A value's definition level counts the optional and repeated nodes above it that are there.
	defined uint8 // the level of a value that is not null
	element uint8 // the least level of an element of a list, or 0 if there are no lists
}

// A conversion makes a cell of a value, which is either a number's bits or bytes.
type conversion func(bits uint64, bytes string) table.Cell

var errSchema = errors.New("its schema is not a tree")

// readSchema takes the columns from a tree that is listed depth first, and returns the number of its leaves.
func (f *file) readSchema(nodes []format.SchemaElement) (leaves int, err error) {
	if len(nodes) == 0 {
		return 0, errSchema
	}
	rest := nodes[1:]
	for range nodes[0].NumChildren.V {
		first, size := leaves, 0
		for open := 1; open > 0; size++ {
			if size == len(rest) || rest[size].NumChildren.V < 0 {
				return 0, errSchema
			}
			if rest[size].NumChildren.V == 0 && rest[size].Type.Valid {
				leaves++
			}
			open += int(rest[size].NumChildren.V) - 1
		}
		if leaves > first && !strings.HasPrefix(rest[0].Name, "__index_level_") {
			column, l := describe(rest[:size])
			l.index = first
			f.columns, f.leaves = append(f.columns, column), append(f.leaves, l)
		}
		rest = rest[size:]
	}
	if len(rest) > 0 {
		return 0, errSchema
	}
	return leaves, nil
}

// describe takes the nodes of a column. It knows a leaf, and a list whose repeated node is a leaf or has only one.
func describe(nodes []format.SchemaElement) (table.Column, leaf) {
	column := table.Column{Name: nodes[0].Name, Kind: table.Unsupported}
	_, list := nodes[0].LogicalType.Value.(*format.ListType)
	list = list || nodes[0].ConvertedType.Valid && nodes[0].ConvertedType.V == deprecated.List
	if len(nodes) > 3 || len(nodes) > 1 && (!list || nodes[0].NumChildren.V != 1) {
		return column, leaf{}
	}
	last := &nodes[len(nodes)-1]
	l := leaf{physical: last.Type.V}
	for _, node := range nodes {
		if node.RepetitionType.V != format.Required {
			l.defined++
		}
		if node.RepetitionType.V == format.Repeated {
			if column.List {
				return column, leaf{}
			}
			column.List, l.element = true, l.defined
		}
	}
	switch l.physical {
	case format.Int32, format.Float:
		l.size = 4
	case format.Int64, format.Double:
		l.size = 8
	case format.FixedLenByteArray:
		l.size = int(last.TypeLength.V)
		if l.size < 1 {
			return column, leaf{}
		}
	}
	column.Kind, l.cell = meaning(last)
	return column, l
}

// meaning goes by a leaf's logical type, or in older files by its converted type.
func meaning(node *format.SchemaElement) (table.Kind, conversion) {
	switch logical := node.LogicalType.Value.(type) {
	case *format.NullType:
		return table.Empty, func(uint64, string) table.Cell { return table.Cell{} }
	case *format.TimestampType, *format.TimeType:
		return table.Unsupported, nil
	case *format.DateType:
		return table.Texts, date
	case *format.DecimalType:
		return decimal(node.Type.V, int(logical.Scale))
	case *format.Float16Type:
		if node.Type.V != format.FixedLenByteArray || node.TypeLength.V != 2 {
			return table.Unsupported, nil
		}
		return table.Floats, half
	case *format.IntType:
		if !logical.IsSigned {
			return table.Integers, unsigned
		}
	}
	if node.ConvertedType.Valid {
		switch node.ConvertedType.V {
		case deprecated.TimeMillis, deprecated.TimeMicros, deprecated.TimestampMillis, deprecated.TimestampMicros, deprecated.Interval:
			return table.Unsupported, nil
		case deprecated.Date:
			return table.Texts, date
		case deprecated.Decimal:
			return decimal(node.Type.V, int(node.Scale.V))
		case deprecated.Uint8, deprecated.Uint16, deprecated.Uint32, deprecated.Uint64:
			return table.Integers, unsigned
		}
	}
	return physicalMeaning(node.Type.V)
}

func physicalMeaning(physical format.Type) (table.Kind, conversion) {
	switch physical {
	case format.Boolean:
		return table.Integers, func(bits uint64, _ string) table.Cell { return table.Cell{Type: table.Bool, Bits: bits} }
	case format.Int32:
		return table.Integers, func(bits uint64, _ string) table.Cell { return table.Cell{Type: table.Int, Bits: uint64(int32(bits))} }
	case format.Int64:
		return table.Integers, func(bits uint64, _ string) table.Cell { return table.Cell{Type: table.Int, Bits: bits} }
	case format.Float:
		return table.Floats, func(bits uint64, _ string) table.Cell { return single(math.Float32frombits(uint32(bits))) }
	case format.Double:
		return table.Floats, func(bits uint64, _ string) table.Cell { return table.Cell{Type: table.Float64, Bits: bits} }
	case format.ByteArray, format.FixedLenByteArray:
		return table.Texts, func(_ uint64, bytes string) table.Cell { return text(bytes) }
	}
	return table.Unsupported, nil
}

func text(s string) table.Cell { return table.Cell{Type: table.Text, Notation: table.Point, Text: s} }

func single(x float32) table.Cell {
	return table.Cell{Type: table.Float32, Bits: math.Float64bits(float64(x))}
}

func half(_ uint64, bytes string) table.Cell {
	return single(float16.Frombits(uint16(bytes[0]) | uint16(bytes[1])<<8).Float32())
}

func unsigned(bits uint64, _ string) table.Cell {
	if bits > math.MaxInt64 {
		return table.Cell{Type: table.Uint, Bits: bits}
	}
	return table.Cell{Type: table.Int, Bits: bits}
}

func date(days uint64, _ string) table.Cell {
	return text(time.Unix(int64(int32(days))*24*60*60, 0).UTC().Format(time.DateOnly))
}

// decimal gives a number as text, from which it is rounded only once.
func decimal(physical format.Type, scale int) (table.Kind, conversion) {
	const maxScale = 76 // Arrow's
	if scale < 0 || scale > maxScale {
		return table.Unsupported, nil
	}
	kind := table.Floats
	if scale == 0 {
		kind = table.Integers
	}
	unit := new(big.Int).Exp(big.NewInt(10), big.NewInt(int64(scale)), nil)
	return kind, func(bits uint64, bytes string) table.Cell {
		n := big.NewInt(int64(bits))
		switch {
		case physical == format.Int32:
			n.SetInt64(int64(int32(bits)))
		case bytes != "": // in two's complement, with the high byte first
			n.SetBytes([]byte(bytes))
			if bytes[0] >= 0x80 {
				n.Sub(n, new(big.Int).Lsh(big.NewInt(1), uint(8*len(bytes))))
			}
		}
		return text(new(big.Rat).SetFrac(n, unit).FloatString(scale))
	}
}
