package kernel

import "math/bits"

// A philoxKey names one sequence of random words by its seed, step and stream.
type philoxKey [3]uint64

// blockWords is how many words one counter gives.
const blockWords = 4

// fill writes whole blocks of the sequence, from the given one on. It is the Philox4x64-10 generator of Salmon, Moraes,
// Dror and Shaw (2011), whose key is the seed and the step, and whose counter is the block's number and the stream.
//
// It has no SIMD twin: a vector needs four multiplications and a dozen other instructions for each 128-bit product.
func (k philoxKey) fill(words []uint64, block uint64) {
	var keys [10][2]uint64
	for round := range keys {
		keys[round][0] = k[0] + uint64(round)*0x9E3779B97F4A7C15
		keys[round][1] = k[1] + uint64(round)*0xBB67AE8584CAA73B
	}
	for ; len(words) >= blockWords; words = words[blockWords:] {
		// Written out, the rounds are a third faster than in a loop.
		a, b, c, d := philoxRound(block, k[2], 0, 0, &keys[0])
		a, b, c, d = philoxRound(a, b, c, d, &keys[1])
		a, b, c, d = philoxRound(a, b, c, d, &keys[2])
		a, b, c, d = philoxRound(a, b, c, d, &keys[3])
		a, b, c, d = philoxRound(a, b, c, d, &keys[4])
		a, b, c, d = philoxRound(a, b, c, d, &keys[5])
		a, b, c, d = philoxRound(a, b, c, d, &keys[6])
		a, b, c, d = philoxRound(a, b, c, d, &keys[7])
		a, b, c, d = philoxRound(a, b, c, d, &keys[8])
		words[0], words[1], words[2], words[3] = philoxRound(a, b, c, d, &keys[9])
		block++
	}
}

func philoxRound(a, b, c, d uint64, key *[2]uint64) (_, _, _, _ uint64) {
	highA, lowA := bits.Mul64(0xD2E7470EE14C6C93, a)
	highC, lowC := bits.Mul64(0xCA5A826395121157, c)
	return highC ^ (b ^ key[0]), lowC, highA ^ (d ^ key[1]), lowA
}
