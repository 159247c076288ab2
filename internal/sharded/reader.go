package sharded

import (
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/tensor"
)

// A ReadFunc reads the rows from start up to stop of a stored variable, which must have them.
type ReadFunc func(name string, whole customdevice.Type, start, stop int) (*tensor.Tensor, error)

// A Reader is embedded in variable.Weights, to whose methods it adds none.
type Reader struct{ readRows ReadFunc }

// ReaderOf returns the Reader that calls read.
func ReaderOf(read ReadFunc) Reader { return Reader{read} }

func (r Reader) embedded() ReadFunc { return r.readRows }

// RowsOf returns the function that reads rows from open weights.
func RowsOf(weights interface{ embedded() ReadFunc }) ReadFunc { return weights.embedded() }
