// Package dataset turns examples into batches, and reads the files that they come in.
package dataset

import (
	"context"
	"io"
	"iter"

	"github.com/lockstep/lockstep/internal/tensorfile"
	"github.com/lockstep/lockstep/tensor"
)

// A Batch holds one tensor for each field of the examples, such as images and labels. Axis 0 counts the examples.
type Batch []*tensor.Tensor

// Len returns the number of examples.
func (b Batch) Len() int {
	if len(b) == 0 || len(b[0].Shape()) == 0 {
		return 0
	}
	return b[0].Shape()[0]
}

// A Source gives whole batches, and knows nothing of replicas. So the order of examples is the same on any number.
type Source interface {
	// Epoch yields one pass over the data, numbered from 0, and stops after an error. A batch's memory may be
	// reused for the next one: clone its tensors to keep them.
	Epoch(ctx context.Context, number int) iter.Seq2[Batch, error]
}

// ReadIDX reads a tensor in the IDX format of MNIST, gzipped or not. A truncated or damaged file is DataLoss.
func ReadIDX(r io.Reader) (*tensor.Tensor, error) { return tensorfile.ReadIDX(r) }

func invalid(format string, args ...any) error {
	return tensor.Errorf(tensor.InvalidArgument, format, args...)
}
