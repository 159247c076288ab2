//go:build !purego

package kernel

// usable returns the instruction sets that this processor runs, slowest first. Every arm64 has NEON.
func usable() []*instructionSet {
	neon := portable()
	neon.name = "neon"
	neon.useNEON()
	return []*instructionSet{portable(), neon}
}
