//go:build !amd64 || purego

package kernel

func usable() []*instructionSet { return []*instructionSet{portable()} }
