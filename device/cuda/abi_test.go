package cuda

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/internal/dynlib"
	kit "github.com/lockstep/lockstep/internal/testkit"
)

const headers = "#include <cuda.h>\n#include <nvrtc.h>\n#include <cublas_v2.h>\n"

var tables = []struct {
	prefix, stub string
	functions    reflect.Type
}{
	{"cu", "libcuda.so", reflect.TypeFor[cudaFunctions]()},
	{"nvrtc", "libnvrtc.so", reflect.TypeFor[nvrtcFunctions]()},
	{"cublas", "libcublas.so", reflect.TypeFor[cublasFunctions]()},
}

// cc runs the C compiler on the headers and some more source, and returns its output.
func cc(t *testing.T, source string, flags ...string) string {
	t.Helper()
	flags = append(flags, "-std=gnu11", "-isystem", Toolkit(t, "include"), "-x", "c", "-")
	cmd := exec.CommandContext(t.Context(), kit.Program(t, "cc"), flags...)
	cmd.Stdin = strings.NewReader(headers + source)
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v:\n%s", err, out)
	}
	return string(out)
}

func assertion(place, format string, args ...any) string {
	return fmt.Sprintf("_Static_assert(%s, %q);\n", fmt.Sprintf(format, args...), place)
}

// A source is the package without its tests. Types from other packages are unknown in it.
type source struct {
	positions *token.FileSet
	files     map[string]*ast.File
	info      *types.Info
}

// Import implements types.Importer.
func (source) Import(path string) (*types.Package, error) {
	if path == "unsafe" {
		return types.Unsafe, nil
	}
	return nil, os.ErrNotExist
}

func readSource(t *testing.T) source {
	s := source{token.NewFileSet(), map[string]*ast.File{}, &types.Info{Types: map[ast.Expr]types.TypeAndValue{}, Defs: map[*ast.Ident]types.Object{}, Uses: map[*ast.Ident]types.Object{}}}
	var files []*ast.File
	for _, name := range kit.Must(filepath.Glob("*.go")) {
		if !strings.HasSuffix(name, "_test.go") {
			file, err := parser.ParseFile(s.positions, name, nil, parser.ParseComments)
			kit.OK(t, err)
			s.files[name] = file
			files = append(files, file)
		}
	}
	config := types.Config{Importer: s, Error: func(error) {}}
	_, _ = config.Check("cuda", s.positions, files, s.info) // it fails for want of the imports
	return s
}

func TestConstantsAreThoseOfTheHeaders(t *testing.T) {
	s := readSource(t)
	var assertions strings.Builder
	for node := range ast.Preorder(s.files["abi.go"]) {
		if spec, ok := node.(*ast.ValueSpec); ok {
			value := s.info.Defs[spec.Names[0]].(*types.Const).Val()
			assertions.WriteString(assertion(spec.Names[0].Name, "%s == %s", strings.TrimSpace(spec.Comment.Text()), value))
		}
	}
	if assertions.Len() == 0 {
		t.Fatal("abi.go has no constants")
	}
	cc(t, assertions.String(), "-fsyntax-only")
}

// calls returns the calls of each field of the tables, by the table's name and its own.
func (s source) calls() map[string][]*ast.CallExpr {
	names := map[types.Object]string{}
	for node := range ast.Preorder(s.files["abi.go"]) {
		if table, ok := node.(*ast.TypeSpec); ok {
			for _, field := range table.Type.(*ast.StructType).Fields.List {
				names[s.info.Defs[field.Names[0]]] = table.Name.Name + "." + field.Names[0].Name
			}
		}
	}
	calls := map[string][]*ast.CallExpr{}
	for _, file := range s.files {
		for node := range ast.Preorder(file) {
			call, ok := node.(*ast.CallExpr)
			if !ok {
				continue
			}
			method, ok := call.Fun.(*ast.SelectorExpr)
			if !ok || method.Sel.Name == "check" {
				continue
			}
			if field, ok := method.X.(*ast.SelectorExpr); ok {
				name := names[s.info.Uses[field.Sel]]
				calls[name] = append(calls[name], call)
			}
		}
	}
	return calls
}

// pointee returns the size of what an argument of the form uintptr(unsafe.Pointer(p)) points to, and 0 for any other.
func (s source) pointee(t *testing.T, arg ast.Expr) int64 {
	text := types.ExprString(arg)
	if !strings.HasPrefix(text, "uintptr(unsafe.Pointer(") {
		return 0
	}
	if strings.Contains(text, "dynlib.CString(") {
		return 1
	}
	pointer, ok := s.info.TypeOf(arg.(*ast.CallExpr).Args[0].(*ast.CallExpr).Args[0]).(*types.Pointer)
	if !ok {
		t.Fatalf("the type of %s is unknown", text)
	}
	return types.SizesFor("gc", "amd64").Sizeof(pointer.Elem())
}

// The calls themselves are compared with the declarations, so no table of signatures can differ from both.
func TestCallsFitTheDeclarationsInTheHeaders(t *testing.T) {
	s := readSource(t)
	calls, declarations := s.calls(), cc(t, "", "-E", "-P")
	var assertions strings.Builder
	// In __builtin_classify_type, 1 is an integer or an enum, and 5 a pointer.
	assertions.WriteString("#define CLASS(T) __builtin_classify_type((T)0)\n#define TEXT(x) #x\n#define SYMBOL(x) TEXT(x)\n")
	for _, table := range tables {
		for field := range table.functions.Fields() {
			name := table.prefix + field.Name
			symbol := name + field.Tag.Get("version")
			assertions.WriteString(assertion(name, "__builtin_strcmp(SYMBOL(%s), %q) == 0", name, symbol))
			declaration := regexp.MustCompile(`\b` + symbol + `\(([^)]*)\);`).FindStringSubmatch(declarations)
			sites := calls[table.functions.Name()+"."+field.Name]
			if declaration == nil || sites == nil {
				t.Fatalf("%s is not declared, or never called", symbol)
			}
			var parameters, zeros []string
			for parameter := range strings.SplitSeq(declaration[1], ",") {
				parameters = append(parameters, regexp.MustCompile(`\w+$`).ReplaceAllString(strings.TrimSpace(parameter), ""))
				zeros = append(zeros, "0")
			}
			result := fmt.Sprintf("__typeof__(%s(%s))", symbol, strings.Join(zeros, ", "))
			for _, call := range sites {
				place := s.positions.Position(call.Pos()).String()
				if len(call.Args) != len(parameters) {
					t.Fatalf("%s: %s takes %d arguments, not %d", place, symbol, len(parameters), len(call.Args))
				}
				if call.Fun.(*ast.SelectorExpr).Sel.Name == "text" {
					assertions.WriteString(assertion(place, "__builtin_types_compatible_p(%s, const char *)", result))
				} else {
					assertions.WriteString(assertion(place, "CLASS(%s) == 1 && sizeof(%[1]s) == 4", result))
				}
				for i, parameter := range parameters {
					assertions.WriteString(assertion(place, "CLASS(%s) == 1 || CLASS(%[1]s) == 5", parameter))
					if size := s.pointee(t, call.Args[i]); size != 0 {
						assertions.WriteString(assertion(place, "sizeof(*(%s)0) == %d || __builtin_types_compatible_p(__typeof__(*(%[1]s)0), void)", parameter, size))
					}
				}
			}
		}
	}
	assertions.WriteString(assertion("success", "CUDA_SUCCESS == 0 && NVRTC_SUCCESS == 0 && CUBLAS_STATUS_SUCCESS == 0"))
	cc(t, assertions.String(), "-fsyntax-only")
}

func TestTheToolkitsStubsHaveEverySymbol(t *testing.T) {
	for _, table := range tables {
		so, err := dynlib.Open(false, Toolkit(t, "lib/stubs/"+table.stub))
		kit.OK(t, err)
		kit.OK(t, bind(so, reflect.New(table.functions).Interface(), table.prefix, nil))
		kit.OK(t, so.Unload()) // or it would stand for the real library, whose name it has
	}
}
