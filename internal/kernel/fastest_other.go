//go:build !(amd64 || arm64) || purego

package kernel

func usable() []*instructionSet { return []*instructionSet{portable()} }
