// Package collective runs collective operations among a group of members, on plain Go slices.
//
// Every member makes the same calls in the same order. The calls are always checked: members that disagree on
// what to do all get one error that says who asked for what, before any output is written. A member that fails or
// leaves fails those that wait for it, and no call waits past the group's timeout. Once a call has returned, with
// or without an error, nobody touches its buffers.
//
// Floating-point reductions follow one tree, which splits n members after the largest power of two below n. So
// their results do not depend on the order of arrival, or on how the data is divided among calls.
package collective
