package main

import (
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
)

func TestItLearnsAPattern(t *testing.T) {
	kit.Equal(t, kit.Must(run(t.Context(), []byte("aébéc"), 40, 5)), "aébéc")
}

func TestTextMayBeInAnyUsualEncoding(t *testing.T) {
	for _, data := range []string{"é!", "\ufeffé!", "\xe9!", "\xff\xfe\xe9\x00!\x00", "\xfe\xff\x00\xe9\x00!"} {
		kit.Equal(t, string(decode([]byte(data))), "é!")
	}
}
