// Package clone copies tensors for callers that can report an error.
package clone

import "github.com/lockstep/lockstep/tensor"

// Tensor is [tensor.Tensor.Clone], but gives ResourceExhausted where that would abort the process.
func Tensor(t *tensor.Tensor) (*tensor.Tensor, error) {
	own, err := tensor.Zeros(t.DType(), t.Shape()...)
	if err != nil {
		return nil, err
	}
	copy(own.Bytes(), t.Bytes())
	return own, nil
}
