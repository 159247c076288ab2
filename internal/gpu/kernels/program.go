// Package kernels computes the built-in ops on a GPU, with the bits of the CPU's SIMD kernels.
//
// The kernels are in the folder source, in C that both OpenCL and CUDA compile. Beyond C, a file there has
//
//	KERNEL name(const T *x, Index length, Index strides[2]) { ... }
//	PARAMETERS(const T *x, Index length);
//
// The first is a kernel, which ends at the first brace in column 1. The second declares parameters that all kernels of the
// source take, and that its functions find in a Job. Arguments go by name. T is the element type, and Index an integer of
// 32 bits where that is enough, since GPUs are slow at dividing more.
package kernels

import (
	"embed"
	"fmt"
	"io/fs"
	"regexp"
	"strconv"
	"strings"
	"sync"

	"github.com/lockstep/lockstep/internal/gpu/backend"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

//go:embed source
var sources embed.FS

var (
	kernelText = regexp.MustCompile(`(?ms)^KERNEL (\w+)\(([^)]*)\) \{\n(.*?)^\}\n`)
	sharedText = regexp.MustCompile(`(?m)^PARAMETERS\(([^)]*)\);\n`)
	inclusion  = regexp.MustCompile(`(?m)^#include "(.*)"\n`)
)

// A variant is all that a kernel's source depends on. Lengths are not among that.
type variant struct {
	kernel  string
	dtype   tensor.DType // T, if it has one
	threads int          // in a group; 0 for the most
	header  string       // comes before the kernel's file
	defines string       // C that comes before that
	arrays  string       // in place of the word ARRAYS among its parameters
	paired  bool         // it must leave registers for a second group, which computes while the first is at a barrier
	wide    bool         // an Index has 64 bits
}

// A Program is one variant of a kernel. There is only one for each, so it can be a key.
type Program struct {
	Kernel     string // its name
	Threads    int    // in each group
	parameters []parameter
	text       string // without the dialect
}

// A parameter is an array, a number, or a list of numbers.
type parameter struct {
	declaration string // as it is written
	name, kind  string
	isArray     bool
	count       int // of a list, and else 0
}

func (p parameter) isReal() bool { return p.kind == "T" || p.kind == "double" }

var programs sync.Map // by variant

func programOf(v variant) *Program {
	known, ok := programs.Load(v)
	if !ok {
		known, _ = programs.LoadOrStore(v, newProgram(v))
	}
	return known.(*Program)
}

// Source returns the program in a dialect.
func (p *Program) Source(dialect backend.Dialect) string {
	file := map[backend.Dialect]string{backend.OpenCL: "opencl.h", backend.CUDA: "cuda.h"}[dialect]
	return fmt.Sprintf("// %s\n%s%s", p.Kernel, read(file), p.text)
}

// Names lists the kernels.
func Names() (names []string) {
	for name := range definitions() {
		names = append(names, name)
	}
	return names
}

// A definition is the text of a kernel.
type definition struct{ file, parameters, body string }

var definitions = sync.OnceValue(func() map[string]definition {
	all := map[string]definition{}
	files, _ := fs.Glob(sources, "source/*.c") // the pattern is sound
	for _, path := range files {
		file := strings.TrimPrefix(path, "source/")
		for _, match := range kernelText.FindAllStringSubmatch(read(file), -1) {
			all[match[1]] = definition{file, match[2], match[3]}
		}
	}
	return all
})

func read(file string) string {
	text, err := sources.ReadFile("source/" + file)
	if err != nil {
		panic(err)
	}
	return string(text)
}

// constants are those that the kernels share with the code here.
var constants = define("LONGEST_CHAIN", kernel.LongestChain) + define("SEQUENTIAL_ROWS", kernel.SequentialRows) +
	define("LANE_COUNT", kernel.LaneCount) + define("BLOCK_QUERIES", kernel.BlockQueries) + define("BLOCK_KEYS", kernel.BlockKeys) +
	define("SQUARES_KEY", fmt.Sprintf("%#xul", uint64(kernel.SquaresKey))) + define("AXES", maxAxes) + define("SPAN", span) +
	define("SIDE", turnedSide) + define("LEVELS", nodeLevels) + define("TREE_HEIGHT", treeHeight) + define("AHEAD", ahead)

func define(name string, value any) string { return fmt.Sprintf("#define %s %v\n", name, value) }

func include(file string) string { return fmt.Sprintf("#include %q\n", file) }

func newProgram(v variant) *Program {
	d := definitions()[v.kernel]
	p := &Program{Kernel: v.kernel, Threads: v.groupSize()}
	text := define("THREADS", p.Threads) + define("Index", map[bool]string{false: "int", true: "long"}[v.wide]) + constants
	text += define("BOUNDS", map[bool]string{false: "THREADS", true: "THREADS, 2"}[v.paired]) + include("common.h")
	if v.dtype != 0 {
		text += opsOn(v.dtype)
	}
	text += v.defines
	if v.header != "" {
		text += include(v.header)
	}
	text = kernelText.ReplaceAllString(expand(text+include(d.file), map[string]bool{}), "")

	var shared []parameter
	for _, match := range sharedText.FindAllStringSubmatch(text, -1) {
		shared = append(shared, parse(match[1])...)
	}
	own := parse(strings.Replace(d.parameters, "ARRAYS", v.arrays, 1))
	p.parameters = append(shared, own...) //nolint:gocritic // shared is not used to append again
	p.text = withJob(text, shared) + entry(p.parameters, len(shared)) + d.body + "}\n"
	return p
}

// expand puts each file in the place where it is first included.
func expand(text string, included map[string]bool) string {
	return inclusion.ReplaceAllStringFunc(text, func(line string) string {
		file := inclusion.FindStringSubmatch(line)[1]
		if included[file] {
			return ""
		}
		included[file] = true
		return expand(read(file), included)
	})
}

func parse(list string) (parameters []parameter) {
	for declaration := range strings.SplitSeq(list, ",") {
		words := strings.Fields(declaration)
		if len(words) == 0 {
			continue
		}
		p := parameter{declaration: strings.Join(words, " "), kind: strings.Join(words[:len(words)-1], " ")}
		p.name, p.isArray = strings.CutPrefix(words[len(words)-1], "*")
		if name, count, isList := strings.Cut(p.name, "["); isList {
			p.name = name
			p.count, _ = strconv.Atoi(strings.Replace(strings.TrimSuffix(count, "]"), "AXES", strconv.Itoa(maxAxes), 1))
		}
		if p.isArray {
			p.declaration = "GLOBAL " + p.declaration
		}
		parameters = append(parameters, p)
	}
	return parameters
}

// withJob replaces the declarations of shared parameters by that of their struct, in the place of the first.
func withJob(text string, shared []parameter) string {
	job := "typedef struct {\n"
	for _, p := range shared {
		job += "  " + p.declaration + ";\n"
	}
	job += "} Job;\n"
	return sharedText.ReplaceAllStringFunc(text, func(string) string {
		defer func() { job = "" }()
		return job
	})
}

// entry returns the start of the kernel as drivers call it. It takes the allocation of each array, and then a struct with
// 8 bytes for the offset of each, and for each number. The first parameters go into a Job.
func entry(parameters []parameter, shared int) string {
	var pointers, values []string
	words := 0
	word := func(p parameter) string {
		words++
		if p.isReal() {
			return fmt.Sprintf("(%s)bits_double(numbers.words[%d])", p.kind, words-1)
		}
		return fmt.Sprintf("(%s)numbers.words[%d]", p.kind, words-1)
	}
	for _, p := range parameters {
		switch {
		case p.isArray:
			pointers = append(pointers, "GLOBAL char *"+p.name+"_memory, ")
			values = append(values, fmt.Sprintf("(GLOBAL %s *)(%s_memory + %s)", p.kind, p.name, word(parameter{kind: "long"})))
		case p.count > 0:
			elements := make([]string, p.count)
			for i := range elements {
				elements[i] = word(p)
			}
			values = append(values, "{"+strings.Join(elements, ", ")+"}")
		default:
			values = append(values, word(p))
		}
	}
	text := fmt.Sprintf("\ntypedef struct { long words[%d]; } Numbers;\n\n", words)
	text += fmt.Sprintf("ENTRY %s(%sNumbers numbers) {\n", backend.Entry, strings.Join(pointers, ""))
	if shared > 0 {
		text += fmt.Sprintf("  const Job shared_parameters = {\n    %s};\n", strings.Join(values[:shared], ",\n    "))
		text += "  const Job *job = &shared_parameters;\n"
	}
	for i, p := range parameters[shared:] {
		text += fmt.Sprintf("  %s = %s;\n", p.declaration, values[shared+i])
	}
	return text
}
