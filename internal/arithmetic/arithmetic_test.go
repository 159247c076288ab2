package arithmetic_test

import (
	"strings"
	"testing"

	"github.com/lockstep/lockstep/internal/arithmetic"
	kit "github.com/lockstep/lockstep/internal/testkit"
)

func TestKindsAreAlikeInOneRevisionOfOneFamily(t *testing.T) {
	for _, c := range []struct {
		kinds, names string
		alike        bool
	}{
		{"", "", true},
		{"go/r2 go/r2", "go", true},
		{"neon/r2 avx2/r2 avx512/r2", "avx2 avx512 neon", true},
		{"avx2 avx2/r1", "avx2", true},
		{"avx2/r2 go/r2", "avx2 go", false},
		{"plugin/r2 avx2/r2", "avx2 plugin", false},
		{"avx2/r2 avx2", "avx2/r1 avx2/r2", false},
	} {
		var mix arithmetic.Mix
		for _, text := range strings.Fields(c.kinds) {
			mix = append(mix, arithmetic.Parse(text))
		}
		kit.Equal(t, []any{strings.Join(mix.Names(mix), " "), mix.Alike()}, []any{c.names, c.alike})
	}
}
