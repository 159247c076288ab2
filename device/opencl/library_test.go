package opencl

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	kit "github.com/lockstep/lockstep/internal/testkit"
)

var wordStart = regexp.MustCompile(`([a-z])([A-Z])|([A-Z])([A-Z][a-z])`)

func TestConstantsAreThoseOfTheHeader(t *testing.T) {
	_, err := os.Stat("/usr/include/CL/cl.h")
	kit.Need(t, err == nil, "OpenCL's headers")
	source := "#define CL_TARGET_OPENCL_VERSION 120\n#include <CL/opencl.h>\n"
	for node := range ast.Preorder(kit.Must(parser.ParseFile(token.NewFileSet(), "library.go", nil, 0))) {
		if block, ok := node.(*ast.GenDecl); ok && block.Tok == token.CONST && block.Lparen.IsValid() {
			for _, spec := range block.Specs {
				constant := spec.(*ast.ValueSpec)
				name := "CL_" + strings.ToUpper(wordStart.ReplaceAllString(constant.Names[0].Name, "${1}${3}_${2}${4}"))
				source += fmt.Sprintf("_Static_assert(%s == (%s), %[1]q);\n", name, types.ExprString(constant.Values[0]))
			}
		}
	}
	if !strings.Contains(source, "CL_DEVICE_SINGLE_FP_CONFIG") {
		t.Fatal("library.go has no block of constants")
	}
	cc := exec.CommandContext(t.Context(), kit.Program(t, "cc"), "-fsyntax-only", "-x", "c", "-")
	cc.Stdin = strings.NewReader(source)
	if out, err := cc.CombinedOutput(); err != nil {
		t.Errorf("%v:\n%s", err, out)
	}
}
