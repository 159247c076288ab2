// Package testutil helps to test programs, ops, devices and transports that are built on lockstep.
//
// Its checks return an error, as those of testing/fstest do. Only those on a fake clock need a testing.T:
//
//   - [TestDevice] and [TestTransport] hold an implementation to its contract.
//   - [CheckGradient] and [CheckReplicas] test a function of handles.
//   - [CheckCollective] holds a collective algorithm to its definition, and [CheckSchedules] tests any collective program.
//   - [DiffOps] compares a logging device's record with the ops that were expected.
//   - [Simulate] runs a program on a simulated [Cluster], and gives its time, rounds and bytes.
//   - [CheckRecovery] runs a whole job there, under seeded faults and restarts.
//
// Its devices wrap any other: [Inject] makes faults, [TrackBuffers] finds leaks, [StopAtNonFinite] finds the first
// NaN, and [Compare] the first op on which two devices differ.
package testutil
