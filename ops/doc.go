// Package ops is what programs compute with.
//
// [Run] opens a [Scope] on a device for one step. Ops take the scope and return a [Handle], with no error, so they
// nest like the mathematics. An op that fails gives a failed handle and fails the step: later ops fail the same
// way, reading a handle returns the cause, and so does Run, whether or not anything was read. The error has a
// [tensor.Code], and names the op, the device and the caller's line.
//
// When Run returns, the devices have finished and the step's handles are released, except those passed to
// [Scope.Keep].
//
// The operands of an op have one element type; nothing is converted silently. Elementwise ops broadcast as NumPy
// does. Arithmetic works on all integer and float types. On float16 and bfloat16, each op computes in float32 and
// rounds its result. Axes may be negative, to count from the end. On a parallel device each op runs on every replica,
// on that replica's part of the operands.
package ops

//go:generate go run ./internal/opsgen
