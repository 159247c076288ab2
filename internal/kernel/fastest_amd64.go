//go:build !purego

package kernel

import "golang.org/x/sys/cpu"

// usable returns the instruction sets that this processor runs, slowest first.
func usable() []*instructionSet {
	sets := []*instructionSet{portable()}
	if !cpu.X86.HasAVX2 || !cpu.X86.HasFMA || !cpu.X86.HasBMI1 {
		return sets
	}
	avx2 := *sets[0]
	avx2.name = "avx2"
	avx2.useAVX2()
	if !cpu.X86.HasAVX512F || !cpu.X86.HasAVX512DQ || !cpu.X86.HasAVX512BW || !cpu.X86.HasBMI2 {
		return append(sets, &avx2)
	}
	avx512 := avx2
	avx512.name = "avx512"
	avx512.useAVX512()
	return append(sets, &avx2, &avx512)
}
