// Package step is the engine under package ops, whose Scope and Handle are defined over those here. It sends a step's ops
// to devices, owns their results, traces, and ends the step in three phases: prepare, vote and commit.
//
// Our other packages convert an *ops.Scope or an ops.Handle to reach what users have no need of.
package step
