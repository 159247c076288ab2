package main

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/exp/apidiff"
)

const internalSource = `type Scope struct{ N int }; type Opaque struct{ n int }; func (*Opaque) Inner() {}; type Options struct{}`

type importer struct{ only *types.Package }

func (i importer) Import(string) (*types.Package, error) { return i.only, nil }

// moduleOf returns a module of one package, whose source may use an internal one, named step.
func moduleOf(t *testing.T, source string) *apidiff.Module {
	var last *types.Package
	for _, p := range [][2]string{
		{"m/internal/step", "package step; " + internalSource},
		{"m/p", `package p; import "m/internal/step"; var _ step.Scope; ` + source},
	} {
		files := token.NewFileSet()
		file, err := parser.ParseFile(files, "p.go", p[1], 0)
		if err == nil {
			last, err = (&types.Config{Importer: importer{last}}).Check(p[0], files, []*ast.File{file}, nil)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	return &apidiff.Module{Path: "m", Packages: []*types.Package{last}}
}

func TestBreaksAreFound(t *testing.T) {
	for _, c := range [][2]string{
		{"func F() {}", ""},
		{"func F(int) {}", "func F(int, ...int) {}"},
		{"const C = 1", "const C = 2"},
		{"var V int", "var V uint"},
		{"type I interface{ A() }", "type I interface{ A(); B() }"},
		{"type I interface{ A() }", "type I interface{ A(); b() }"},
		{"type S struct{ a int }", "type S struct{ a []int }"},
		{"type S struct{ A int }", "type S struct{}"},
		{"type S struct{ A int `json:\"a\"` }", "type S struct{ A int `json:\"b\"` }"},
		{"type S struct{}; func (S) M() {}", "type S struct{}; func (*S) M() {}"},
		{"type O func(*a); type a struct{}", "type O func(*a) error; type a struct{}"},
		{"func F() (r a) { return }; type a struct{ A int }", "func F() (r a) { return }; type a struct{}"},
		{"type N interface{ int | uint }", "type N interface{ int }"},
		{"type n interface{ ~int }; func F[T n]() {}", "type n interface{ int }; func F[T n]() {}"},
	} {
		if len(breaks(moduleOf(t, c[0]), moduleOf(t, c[1]))) == 0 {
			t.Errorf("%q may become %q", c[0], c[1])
		}
	}
}

func TestCompatibleChangesShowOnlyWhatTheyAdd(t *testing.T) {
	for _, c := range [][3]string{
		{"func F(a []byte) {}", "func F(b []uint8) {}", ""},
		{"type S struct{ a int }", "type S step.Opaque", ""},
		{"type O func(*a); type a struct{}", "type O func(*b); type b struct{ c []int }", ""},
		{"type O func(*a); type a struct{}", "type O func(*step.Options)", ""},
		{"type S struct{ a int }", "type S step.Scope", "pkg p, type S struct, N int"},
		{"type S struct{}; func (*S) M() {}", "type S struct{}; func (S) M() {}", "pkg p, method (S) M()"},
		{"type N interface{ int }", "type N interface{ int | uint }", "pkg p, type N interface, uint"},
		{"", "func F[T any](T, ...int) (a, b error) { return }", "pkg p, func F[$0 any]($0, ...int) (error, error)"},
	} {
		released, current := moduleOf(t, c[0]), moduleOf(t, c[1])
		got := slices.Concat(breaks(released, current), without(features(current), features(released)))
		if strings.Join(got, "\n") != c[2] {
			t.Errorf("%q as %q gives %q, want %q", c[0], c[1], got, c[2])
		}
	}
}

func TestARecordMustBeExact(t *testing.T) {
	path := filepath.Join(t.TempDir(), "next.txt")
	for recorded, ok := range map[string]bool{"a\nb\n": true, "a\n": false, "a\nb\nc\n": false, "b\na\n": false} {
		if err := os.WriteFile(path, []byte(recorded), 0o600); err != nil {
			t.Fatal(err)
		}
		if err := check(path, []string{"a", "b"}); (err == nil) != ok {
			t.Errorf("%q gives %v", recorded, err)
		}
	}
}
