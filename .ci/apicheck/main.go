// Command apicheck compares a module's exported API with that of its release, and with the records of both.
// The script .ci/api runs it.
package main

import (
	"errors"
	"flag"
	"fmt"
	"go/token"
	"go/types"
	"log"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/exp/apidiff"
	"golang.org/x/tools/go/packages"
)

func main() {
	log.SetFlags(0)
	record := flag.Bool("record", false, "rewrite the records, unless the API is broken")
	flag.Parse()
	if flag.NArg() != 2 {
		log.Fatal("usage: apicheck [-record] RELEASED-FOLDER CURRENT-FOLDER")
	}
	if err := run(flag.Arg(0), flag.Arg(1), *record); err != nil {
		log.Fatal(err)
	}
}

func run(releasedFolder, currentFolder string, record bool) error {
	released, err := load(releasedFolder)
	if err != nil {
		return err
	}
	current, err := load(currentFolder)
	if err != nil {
		return err
	}
	if broken := breaks(released, current); len(broken) > 0 {
		return fmt.Errorf("this would break programs that use the release:\n%s", strings.Join(broken, "\n"))
	}
	keep := check
	if record {
		keep = write
	}
	old := features(released)
	return errors.Join(
		keep(filepath.Join(currentFolder, "api", "released.txt"), old),
		keep(filepath.Join(currentFolder, "api", "next.txt"), without(features(current), old)),
	)
}

// load returns the packages that other modules can import from the one in a folder.
func load(folder string) (*apidiff.Module, error) {
	loaded, err := packages.Load(&packages.Config{
		Dir:  folder,
		Mode: packages.NeedName | packages.NeedFiles | packages.NeedTypes | packages.NeedModule,
		Env:  append(os.Environ(), "GOOS=linux", "GOARCH=amd64", "CGO_ENABLED=0"), // so that every machine writes the same records
	}, "./...")
	if err != nil {
		return nil, err
	}
	if packages.PrintErrors(loaded) > 0 || len(loaded) == 0 {
		return nil, fmt.Errorf("the module in %s does not build", folder)
	}
	module := &apidiff.Module{Path: loaded[0].Module.Path}
	for _, p := range loaded {
		if p.Name != "main" && len(p.GoFiles) > 0 && !isInternal(p.PkgPath) {
			module.Packages = append(module.Packages, p.Types)
		}
	}
	return module, nil
}

func isInternal(path string) bool { return slices.Contains(strings.Split(path, "/"), "internal") }

// hideSettings makes all option types, func(*hidden), alike. No program can write one, but apidiff would hold the
// hidden type to the rules.
func hideSettings(module *apidiff.Module) {
	hidden := types.NewTypeName(token.NoPos, types.NewPackage("internal", "internal"), "settings", nil)
	parameter := types.NewParam(token.NoPos, nil, "", types.NewPointer(types.NewNamed(hidden, types.NewStruct(nil, nil), nil)))
	option := types.NewSignatureType(nil, nil, nil, types.NewTuple(parameter), nil, false)
	for _, p := range module.Packages {
		for _, name := range p.Scope().Names() {
			object := p.Scope().Lookup(name)
			if t, ok := object.Type().(*types.Named); ok && t.Obj() == object && (&lister{}).spell(t.Underlying()) == "func(*unexported)" {
				t.SetUnderlying(option)
			}
		}
	}
}

// breaks describes each incompatible change.
func breaks(released, current *apidiff.Module) (broken []string) {
	hideSettings(released)
	hideSettings(current)
	for _, change := range apidiff.ModuleChanges(released, current).Changes {
		if !change.Compatible {
			broken = append(broken, change.Message)
		}
	}
	if len(broken) > 0 {
		return broken
	}
	// apidiff overlooks a narrower constraint, another type argument to a type of another package, and a changed tag.
	now := features(current)
	for _, line := range without(features(released), now) {
		if !slices.Contains(now, strings.Replace(line, "method (*", "method (", 1)) { // a pointer has its value's methods
			broken = append(broken, line+": changed or removed")
		}
	}
	return broken
}

func without(lines, others []string) []string {
	return slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return slices.Contains(others, line) })
}

func text(lines []string) string {
	if len(lines) == 0 {
		return ""
	}
	return strings.Join(lines, "\n") + "\n"
}

func write(path string, lines []string) error { return os.WriteFile(path, []byte(text(lines)), 0o644) }

// check fails unless a file holds just these lines.
func check(path string, lines []string) error {
	data, err := os.ReadFile(path)
	if err != nil || string(data) == text(lines) {
		return err
	}
	recorded := strings.FieldsFunc(string(data), func(r rune) bool { return r == '\n' })
	report := fmt.Sprintf("api/%s is out of date; run .ci/api record and commit the result", filepath.Base(path))
	for _, line := range without(recorded, lines) {
		report += "\n-" + line
	}
	for _, line := range without(lines, recorded) {
		report += "\n+" + line
	}
	return errors.New(report)
}
