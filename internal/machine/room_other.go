//go:build !linux

package machine

// Room returns how many more bytes may be mapped. Only Linux's limits are known.
func Room() int64 { return Unlimited }
