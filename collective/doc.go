// Package collective runs collective operations among a group of members, on plain Go slices.
//
// [Run] starts a group in this process, whose members meet in shared memory. [Connect] and [RunOver] join one over
// a [Transport]. Programs, results and errors are the same on both.
//
// Every member makes the same calls in the same order, and the calls are always checked. Members that disagree all
// get one InvalidArgument that says who asked for what, before any output is written. A member that fails or leaves
// fails those that wait for it at once, and no call waits past the group's timeout. A call that one member cancels
// fails on all that have not finished it when they hear of that, and the next call works. Once a call has returned, with or without
// an error, nobody touches its buffers.
//
// Floating-point reductions follow one tree, which splits n members after the largest power of two below n. So
// their results do not depend on the transport, the order of arrival, or how the data is divided among calls.
//
// # Buffers
//
// A call that returns a slice puts its result at the start of dst if that is long enough, and otherwise allocates,
// so dst may be nil. A call works in place if one of dst and src lies within the other. Buffers that overlap in any
// other way are refused, and inputs are otherwise unchanged.
package collective
