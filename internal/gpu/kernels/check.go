package kernels

import (
	"context"

	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// Bad data is found on the GPU, and reported when its lane next waits. Until then the kernels go on, within their arrays.

func (l *Launcher) check(x Array, forbidsZeros bool, limit int, explain Explanation) {
	if l.err != nil || x.Len() == 0 {
		return
	}
	status, number, err := l.queue.Check(explain)
	l.fail(err)
	l.each(x.Len(), variant{kernel: "check_integers"}, arguments{
		"status": Array{Memory: status}, "check": number,
		"x": x, "dtype": x.DType, "length": x.Len(), "forbids_zeros": forbidsZeros, "limit": limit,
	})
}

func (l *Launcher) checkNoZeros(x Array, err error) {
	l.check(x, true, 0, func(int, int64) error { return err })
}

// checkIndices reports whether there is anything for the indices to pick. If not, either there are none or all are bad.
func (l *Launcher) checkIndices(indices Array, limit int, kind kernel.IndexKind) bool {
	l.check(indices, false, limit, func(position int, index int64) error { return kind.OutOfRange(index, position, limit) })
	return indices.Len() > 0 && limit > 0
}

// assert has the host kernel word the failure.
func assert(l *Launcher, c call) {
	record, attrs, site := c.record, c.attrs, l.site
	l.check(c.in[0], true, 0, func(int, int64) error {
		untrue, _ := tensor.Zeros(tensor.Bool) // a scalar always fits
		return record.Kernel(context.Background(), site, attrs, []*tensor.Tensor{untrue}, nil)
	})
}

func allFinite(l *Launcher, c call) {
	l.Fill(c.out[0], 1)
	for _, x := range c.in {
		l.each(ceilDiv(x.Len(), ahead), variant{kernel: "check_finite", dtype: x.DType}, arguments{"finite": c.out[0], "x": x, "length": x.Len()})
	}
}
