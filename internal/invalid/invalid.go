// Package invalid makes the commonest error.
package invalid

import (
	"github.com/lockstep/lockstep/tensor"
)

// Argument returns an error with the code InvalidArgument. Inlining it in all its callers would only make programs larger.
//
//go:noinline
func Argument(format string, args ...any) error {
	return tensor.Errorf(tensor.InvalidArgument, format, args...)
}
