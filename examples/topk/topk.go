// Package topk is a collective of a user's own, top-k gradient compression. Its tests show how to test one.
package topk

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/collective"
)

// A Compressor sums gradients over a group, but sends only each member's K largest elements. It adds what it held
// back to the next gradient, so nothing is lost. Each member has its own.
type Compressor struct {
	K        int
	residual []float32
}

// AllReduce replaces gradient with the compressed sum. After an error, both it and the compressor are as they were.
func (z *Compressor) AllReduce(ctx context.Context, c *collective.Comm, gradient []float32) error {
	owed, order := slices.Clone(gradient), make([]int32, len(gradient))
	for i := range owed {
		if order[i] = int32(i); z.residual != nil {
			owed[i] += z.residual[i]
		}
	}
	size := func(i int32) float32 { return max(owed[i], -owed[i]) }
	slices.SortStableFunc(order, func(a, b int32) int { return cmp.Compare(size(b), size(a)) })
	indices := order[:min(z.K, len(order))]
	values := make([]float32, len(indices))
	for i, index := range indices {
		values[i], owed[index] = owed[index], 0
	}

	// The label makes members whose gradients differ in length fail, instead of adding up the wrong elements.
	label := collective.WithLabel(fmt.Sprint("top-k of ", len(gradient)))
	indices, err := collective.AllGather(ctx, c, nil, indices, label)
	if err != nil {
		return err
	}
	if values, err = collective.AllGather(ctx, c, nil, values, label); err != nil {
		return err
	}
	clear(gradient)
	for i, index := range indices { // in order of rank, so every member gets the same bits
		gradient[index] += values[i]
	}
	z.residual = owed
	return nil
}
