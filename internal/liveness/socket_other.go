//go:build !linux

package liveness

import "time"

func keepRetransmitting(_ uintptr, _, _ time.Duration) {}
