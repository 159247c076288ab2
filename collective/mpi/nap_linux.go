package mpi

import "golang.org/x/sys/unix"

// nap sleeps for less than the millisecond to which the runtime would round.
func nap() { _ = unix.Nanosleep(&unix.Timespec{Nsec: 10_000}, nil) } // an early end does no harm
