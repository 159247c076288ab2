package catalog_test

import (
	"io/fs"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/internal/catalog"
)

// ops.Apply gives a program its own op of a name, so the library must not ask for one that can be yielded.
func TestTheLibraryAppliesItsNewerOpsThroughOwn(t *testing.T) {
	applied := regexp.MustCompile(`ops\.ApplyN?\([^"\n]*, "(\w+)"`)
	module := os.DirFS("../..")
	err := fs.WalkDir(module, ".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case path == ".git" && entry.IsDir() || path == "internal/optest":
			return fs.SkipDir
		case !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go"):
			return nil
		}
		source, err := fs.ReadFile(module, path)
		for _, match := range applied.FindAllSubmatch(source, -1) {
			if name := string(match[1]); catalog.Of(name).Twins() != nil {
				t.Errorf("%s applies %q, which a program may have registered; write catalog.Own(%[2]q)", path, name)
			}
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}
