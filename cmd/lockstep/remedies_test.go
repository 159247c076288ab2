package main

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
)

func TestEachRemedyThatIsRewordedIsStillTheLibrarys(t *testing.T) {
	var source strings.Builder
	for _, pattern := range []string{"dataset/*.go", "dataset/*/*.go", "dataset/internal/*/*.go", "variable/*.go"} {
		for _, path := range kit.Must(filepath.Glob("../../" + pattern)) {
			if !strings.HasSuffix(path, "_test.go") {
				source.Write(kit.Must(os.ReadFile(path)))
			}
		}
	}
	for pair := range slices.Chunk(slices.Concat(flagTerms, savedTerms, targetTerms), 2) {
		if !strings.Contains(source.String(), pair[0]) {
			t.Errorf("no reader says %q", pair[0])
		}
	}
}
