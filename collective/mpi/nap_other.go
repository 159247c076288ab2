//go:build !linux

package mpi

import "time"

func nap() { time.Sleep(50 * time.Microsecond) }
