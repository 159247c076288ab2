// Package ccl is the collective communication library behind package collective, whose documentation is its contract.
// The public types are defined over these, so another package of ours converts a pointer to reach what users cannot:
//
//	step := (*collective.Comm)((*ccl.Comm)(c).Duplicate(number))
//
// Every call goes through [Comm.Do], waits for the started calls before it, is checked and signed as a request, and is
// handed to a link of one of two backends:
//
//	shm_*.go    members in one process, which read and write each other's buffers
//	wire_*.go   members that exchange messages over a [Transport]
//
// Over a transport, a call goes to the leader of its process (wire_leader.go), which checks it with the others
// (wire_check.go). Small data rides with the check (wire_reduce.go, wire_gather.go, wire_pair.go), and the rest
// follows it (wire_pipeline.go, wire_move.go).
//
// # Locks
//
// A member's mutex is never held together with another. Nor is a deadlockDetector's, which guards all of the
// shared-memory backend too. On the wire, the order is an Inbound's mutex, an endpoint's and its peerTable's, and no
// goroutine holds those of two endpoints. No mutex is held across a send, a hook or a logger.
package ccl
