package lockstep_test

import (
	"cmp"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
)

// sources returns the text of each file with the given ending.
func sources(t *testing.T, ending string) map[string]string {
	texts := map[string]string{}
	kit.OK(t, filepath.WalkDir(".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && strings.HasSuffix(path, ending) && !entry.IsDir() {
			texts[path] = string(kit.Must(os.ReadFile(path)))
		}
		return err
	}))
	return texts
}

func squeezed(text string) string { return strings.Join(strings.Fields(text), " ") }

func TestTheCodeInTheDocsIsCodeThatIsCompiled(t *testing.T) {
	compiled, blocks := squeezed(strings.Join(slices.Collect(maps.Values(sources(t, ".go"))), "\n")), 0
	for page, text := range sources(t, ".md") {
		for _, block := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(text, -1) {
			if blocks++; !strings.Contains(compiled, squeezed(block[1])) {
				t.Errorf("%s shows code that is in no Go file:\n%s", page, block[1])
			}
		}
	}
	if blocks == 0 {
		t.Error("the docs show no code")
	}
}

func TestTheLinksInTheDocsLeadSomewhere(t *testing.T) {
	for page, text := range sources(t, ".md") {
		for _, link := range regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`).FindAllStringSubmatch(text, -1) {
			path := filepath.Join(filepath.Dir(page), cmp.Or(link[1], filepath.Base(page)))
			target, _ := os.ReadFile(path) // a folder has no text
			heading := "# " + strings.ReplaceAll(link[2], "-", " ") + "\n"
			if _, err := os.Stat(path); err != nil || link[2] != "" && !strings.Contains(strings.ReplaceAll(strings.ToLower(string(target)), "-", " "), heading) {
				t.Errorf("%s links to %s#%s", page, link[1], link[2])
			}
		}
	}
}
