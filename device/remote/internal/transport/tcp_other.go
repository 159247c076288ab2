//go:build !linux

package transport

func keepRetransmitting(uintptr) {}
