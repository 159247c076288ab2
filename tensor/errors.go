package tensor

import (
	"context"
	"errors"
	"fmt"
)

// A Code classifies an error. Codes have gRPC's names and numbers, and are matched with [errors.Is]:
//
//	if errors.Is(err, tensor.Aborted) { /* run the step again */ }
type Code uint32

// The error codes.
const (
	Canceled           Code = 1  // the context was cancelled
	Unknown            Code = 2  // the cause carries no code
	InvalidArgument    Code = 3  // the call is wrong whatever the state
	DeadlineExceeded   Code = 4  // a deadline passed
	NotFound           Code = 5  // no such device, op or file
	AlreadyExists      Code = 6  // the name is taken
	PermissionDenied   Code = 7  // the caller may not do this
	ResourceExhausted  Code = 8  // past a memory limit or a quota
	FailedPrecondition Code = 9  // closed, released or destroyed
	Aborted            Code = 10 // lost to a concurrent step, or left by a peer
	OutOfRange         Code = 11 // past the end
	Unimplemented      Code = 12 // nothing can run this
	Internal           Code = 13 // a device panicked or broke its contract
	Unavailable        Code = 14 // cannot be reached now
	DataLoss           Code = 15 // a file is truncated or corrupt
	Unauthenticated    Code = 16 // the caller is not known
)

var codeNames = [...]string{
	"OK", "Canceled", "Unknown", "InvalidArgument", "DeadlineExceeded", "NotFound", "AlreadyExists",
	"PermissionDenied", "ResourceExhausted", "FailedPrecondition", "Aborted", "OutOfRange", "Unimplemented",
	"Internal", "Unavailable", "DataLoss", "Unauthenticated",
}

// Error returns the code's name.
func (c Code) Error() string {
	if int(c) < len(codeNames) {
		return codeNames[c]
	}
	return fmt.Sprintf("Code(%d)", uint32(c))
}

// Errorf is [fmt.Errorf] for an error that has the given code.
func Errorf(code Code, format string, args ...any) error {
	return &codedError{code, fmt.Errorf(format, args...)}
}

// CodeOf returns the outermost code in err's chain, and 0 for nil. A context's errors count as Canceled and
// DeadlineExceeded, and any other error without a code as Unknown.
func CodeOf(err error) Code {
	var code Code
	switch {
	case err == nil, errors.As(err, &code):
		return code
	case errors.Is(err, context.Canceled):
		return Canceled
	case errors.Is(err, context.DeadlineExceeded):
		return DeadlineExceeded
	}
	return Unknown
}

type codedError struct {
	code Code
	err  error
}

func (e *codedError) Error() string   { return e.err.Error() }
func (e *codedError) Unwrap() []error { return []error{e.code, e.err} }
