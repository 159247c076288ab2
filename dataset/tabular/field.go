package tabular

import (
	"slices"

	"github.com/lockstep/lockstep/tensor"
)

// A Field chooses columns and says how they become one tensor. Its methods return changed copies, and apply to all its
// columns. [Learn] refuses one that does not suit their encoding.
type Field struct {
	dtype  tensor.DType
	joined bool // it has an axis for its columns, even if there is only one
	parts  []part
}

// Number reads a column as one float32 for each row, [rows]. True and false are 1 and 0. A column of lists that all have one
// length gives [rows, length].
func Number(column string) Field {
	return single(tensor.Float32, part{Column: column, Encoding: numbers})
}

// Numbers reads columns as [Number] does, side by side: [rows, n].
func Numbers(columns ...string) Field {
	fields := make([]Field, len(columns))
	for i, column := range columns {
		fields[i] = Number(column)
	}
	return Concat(fields...)
}

// Categories gives each value of a column an int64 id, [rows]. The vocabulary is learned and sorted, and numbered from 1.
// Missing and unseen values get 0.
func Categories(column string) Field {
	return single(tensor.Int64, part{Column: column, Encoding: categories})
}

// OneHot gives a float32 for each value in the vocabulary of [Categories], [rows, values]. It is 1 for the value of the row, or
// for each one in its list. Missing and unseen values give only zeros.
func OneHot(column string) Field {
	return single(tensor.Float32, part{Column: column, Encoding: oneHot})
}

// Classes reads labels as int64, [rows]. They are learned, sorted, and numbered from 0. A missing or unseen one is an error.
func Classes(column string) Field {
	return single(tensor.Int64, part{Column: column, Encoding: classes})
}

// Hashed gives each value the int64 id, [rows], that dataset.HashIDs gives its text in a table of count rows.
func Hashed(column string, count int) Field {
	return single(tensor.Int64, part{Column: column, Encoding: hashed, Count: count})
}

// IDs reads whole numbers from 0 up to count as int64 ids, [rows]. A missing one is 0. A count of 0 sets no limit.
func IDs(column string, count int) Field {
	return single(tensor.Int64, part{Column: column, Encoding: ids, Count: count})
}

// Concat puts fields side by side, [rows, n], such as numbers and one-hot columns for a model with one input. If their types
// differ, choose one with [Field.As].
func Concat(fields ...Field) Field {
	joined := Field{joined: true}
	for i, f := range fields {
		joined.parts = append(joined.parts, f.parts...)
		if i == 0 {
			joined.dtype = f.dtype
		} else if f.dtype != joined.dtype {
			joined.dtype = 0
		}
	}
	return joined
}

func single(dtype tensor.DType, p part) Field { return Field{dtype: dtype, parts: []part{p}} }

// As sets the type of the elements. Integers are read exactly, and a value that the type cannot hold is an error.
func (f Field) As(dtype tensor.DType) Field {
	f.dtype = dtype
	return f
}

// Standardize subtracts from numbers their column's mean, and divides by its standard deviation, or by 1 if the column is constant.
// Both are learned from the values that are not missing.
func (f Field) Standardize() Field { return f.with(func(p *part) { p.Standardize = true }) }

// Fill puts a value in place of missing numbers, before they are standardized. By default a missing number is an error.
func (f Field) Fill(value float64) Field {
	return f.with(func(p *part) { p.Fill, p.FillMean = &value, false })
}

// FillMean puts their column's learned mean in place of missing numbers.
func (f Field) FillMean() Field { return f.with(func(p *part) { p.Fill, p.FillMean = nil, true }) }

// MinCount leaves out of a vocabulary the values that occur fewer times than this.
func (f Field) MinCount(count int) Field { return f.with(func(p *part) { p.minCount = count }) }

// MaxValues keeps in a vocabulary only so many of the commonest values.
func (f Field) MaxValues(values int) Field { return f.with(func(p *part) { p.maxValues = values }) }

// Split reads text as a list with this separator, such as "|". Parquet lists and text such as "[1, 2]" need none. Lists of
// ids give [rows, length], padded with 0 to the longest of the table, or in a stream, of the batch.
func (f Field) Split(separator string) Field {
	return f.with(func(p *part) { p.List, p.Separator = true, separator })
}

// Length pads lists of ids to one length, and a longer one is an error. Lists of numbers must have just this length.
func (f Field) Length(length int) Field {
	return f.with(func(p *part) { p.List, p.Length = true, length })
}

func (f Field) with(change func(*part)) Field {
	f.parts = slices.Clone(f.parts)
	for i := range f.parts {
		change(&f.parts[i])
	}
	return f
}
