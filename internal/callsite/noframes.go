//go:build !amd64 || purego || noframepointers

package callsite

// User returns the innermost caller outside the library, as "folder/file.go:12".
func User() string { return unwind() }
