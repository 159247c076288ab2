//go:build !amd64 || purego

package kernel

func fastest() *instructionSet { return portable() }
