//go:build !linux

package remote

func keepRetransmitting(uintptr) {}
