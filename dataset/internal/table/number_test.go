package table

import (
	"math"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"
)

func TestNumbersAreRoundedAsByStrconv(t *testing.T) {
	// The first are halfway between two floats, or just beside that.
	texts := []string{"9007199254740993", "9007199254740995", "9007199254740993.01", "4503599627370496.5", "4503599627370497.5",
		"2251799813685248.25", "9999999999999999999", "18446744073709551616", ".000000000000000001", "-0", "-0.0", "5.", "+1.5", "1E-320"}
	random := rand.New(rand.NewPCG(1, 2))
	for range 300_000 {
		digits := strconv.FormatUint(random.Uint64()>>random.IntN(20)>>random.IntN(2)>>(40*random.IntN(2)), 10)
		at := random.IntN(len(digits))
		texts = append(texts, "-"[:random.IntN(2)]+digits[:at]+"."+digits[at:], digits)
	}
	for _, text := range texts {
		want, _ := strconv.ParseFloat(text, 64)
		for mark, written := range map[byte]string{'.': text, ',': strings.Replace(text, ".", ",", 1)} {
			got, err := Notation{Mark: mark}.float(written)
			if err != nil || math.Float64bits(got) != math.Float64bits(want) {
				t.Fatalf("%s gives %v and %v, want %v", written, got, err, want)
			}
		}
	}
}
