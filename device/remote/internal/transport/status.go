package transport

import (
	"errors"
	"io"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/lockstep/lockstep/tensor"
)

// FromStatus gives an error of gRPC's one of our codes, which are the same.
func FromStatus(err error) error {
	if errors.Is(err, io.EOF) {
		return tensor.Errorf(tensor.Unavailable, "it has ended the session")
	}
	if s, ok := status.FromError(err); ok && err != nil {
		return tensor.Errorf(tensor.Code(s.Code()), "%s", s.Message())
	}
	return err
}

// ToStatus is the inverse of [FromStatus].
func ToStatus(err error) error {
	if err == nil {
		return nil
	}
	return status.Error(codes.Code(tensor.CodeOf(err)), err.Error())
}

// Unreachable says why a peer cannot be used. It keeps the code of a refusal, and makes anything else Unavailable.
func Unreachable(who string, cause error) error {
	code, verb := tensor.CodeOf(cause), "refuses"
	if !slices.Contains([]tensor.Code{tensor.Unauthenticated, tensor.FailedPrecondition, tensor.ResourceExhausted, tensor.InvalidArgument, tensor.Unimplemented}, code) {
		code, verb = tensor.Unavailable, "cannot be reached"
	}
	return tensor.Errorf(code, "%s %s: %s", who, verb, cause.Error())
}
