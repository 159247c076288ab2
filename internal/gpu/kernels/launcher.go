package kernels

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math"

	"github.com/lockstep/lockstep/internal/gpu/backend"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/tensor"
)

// An Array is a dense tensor on a GPU. An empty one may have no memory.
type Array struct {
	Memory backend.Memory
	Offset int // in bytes
	DType  tensor.DType
	Shape  tensor.Shape
}

// Len returns the number of elements.
func (a Array) Len() int { return a.Shape.Len() }

// Size returns the number of bytes.
func (a Array) Size() int { return a.Len() * a.DType.Size() }

// from returns the elements from the given one on, as a vector.
func (a Array) from(element int) Array {
	return Array{a.Memory, a.Offset + element*a.DType.Size(), a.DType, tensor.Shape{a.Len() - element}}
}

// as returns the first elements in another shape.
func (a Array) as(shape ...int) Array { return Array{a.Memory, a.Offset, a.DType, shape} }

// A Queue is where kernels run, in order. So memory may be released as soon as its last kernel has been launched.
type Queue interface {
	// Launch is that of a backend.Queue, but takes 0 for an array that the kernel does not touch.
	Launch(p *Program, groups int, arrays []backend.Memory, numbers []byte) error

	// Take returns memory full of rubbish, and Table memory that holds the data and must not be changed.
	Take(size int) (backend.Memory, error)
	Table(data []byte) (backend.Memory, error)
	Release(backend.Memory)

	// Check returns where a kernel reports bad data, and the number that it gives there. See check.c.
	Check(explain Explanation) (status backend.Memory, number int, err error)

	Hardware() Hardware
}

// An Explanation returns the error for the element that a check has found.
type Explanation func(position int, value int64) error

// Hardware says how to cut up work. That changes no result, unless there is a Multiplier.
type Hardware struct {
	Units        int                // compute units
	PartialBytes int                // about the most scratch memory for partial sums
	Multiplier   backend.Multiplier // or nil
	Wide         bool               // indices have 64 bits, however small the arrays
}

// A Launcher issues the kernels of ops. After a failure it issues nothing more, so its methods return no error.
type Launcher struct {
	queue Queue
	site  ir.Site
	held  []backend.Memory // scratch memory and tables
	err   error

	arrays  []backend.Memory // of the launch under way
	numbers []byte
}

// NewLauncher returns one for the ops of one replica.
func NewLauncher(q Queue, site ir.Site) *Launcher { return &Launcher{queue: q, site: site} }

// Finish releases the scratch memory of what has been issued, and returns its first failure.
func (l *Launcher) Finish() error {
	l.releaseFrom(0)
	return l.err
}

func (l *Launcher) fail(err error) { l.err = cmp.Or(l.err, err) }

// scope returns a function that releases the scratch memory which has been taken since.
func (l *Launcher) scope() (release func()) {
	held := len(l.held)
	return func() { l.releaseFrom(held) }
}

func (l *Launcher) releaseFrom(first int) {
	for _, memory := range l.held[first:] {
		l.queue.Release(memory)
	}
	l.held = l.held[:first]
}

func (l *Launcher) hold(memory backend.Memory, err error) backend.Memory {
	l.fail(err)
	if err == nil {
		l.held = append(l.held, memory)
	}
	return memory
}

// scratch returns an array full of rubbish.
func (l *Launcher) scratch(dtype tensor.DType, shape ...int) Array {
	a := Array{DType: dtype, Shape: shape}
	size, err := a.Shape.Bytes(dtype)
	l.fail(err)
	if l.err == nil && size > 0 {
		a.Memory = l.hold(l.queue.Take(size))
	}
	return a
}

// table returns the data as an array that must not be changed.
func (l *Launcher) table(dtype tensor.DType, data []byte) Array {
	a := Array{DType: dtype, Shape: tensor.Shape{len(data) / dtype.Size()}}
	if l.err == nil && len(data) > 0 {
		a.Memory = l.hold(l.queue.Table(data))
	}
	return a
}

// arguments are those of a kernel by name: an Array, int, int64, bool, float64, tensor.DType, []int or [2]int.
type arguments map[string]any

func (v variant) groupSize() int { return cmp.Or(v.threads, backend.MaxThreads) }

// each launches at least so many threads.
func (l *Launcher) each(threads int, v variant, given ...arguments) {
	l.launch(ceilDiv(threads, v.groupSize()), v, given...)
}

// ahead is how many loads a thread has in flight, where it would otherwise wait for each.
const ahead = 8

// narrowLimit bounds the lengths and numbers of a kernel whose indices have 32 bits. It leaves room for a sum of two.
const narrowLimit = 1 << 29

// launch takes each argument from the first of the given that has it.
func (l *Launcher) launch(groups int, v variant, given ...arguments) {
	if l.err != nil || groups == 0 {
		return
	}
	p := programOf(v)
	l.arrays, l.numbers = l.arrays[:0], l.numbers[:0]
	largest := groups * p.Threads
	for _, parameter := range p.parameters {
		largest = max(largest, l.add(parameter, lookUp(parameter.name, given)))
	}
	if largest >= narrowLimit || l.queue.Hardware().Wide {
		v.wide = true
		p = programOf(v)
	}
	l.fail(l.queue.Launch(p, groups, l.arrays, l.numbers))
}

func lookUp(name string, given []arguments) any {
	for _, some := range given {
		if value, ok := some[name]; ok {
			return value
		}
	}
	return nil
}

// add appends an argument, and returns the largest Index that it brings.
func (l *Launcher) add(p parameter, value any) (largest int) {
	word := func(n int) {
		l.numbers = binary.NativeEndian.AppendUint64(l.numbers, uint64(n))
		if p.kind == "Index" {
			largest = max(largest, n, -n)
		}
	}
	list := func(all []int) {
		for _, n := range all {
			word(n)
		}
		l.numbers = append(l.numbers, make([]byte, 8*(p.count-len(all)))...)
	}
	_, isArray := value.(Array)
	_, isReal := value.(float64)
	if value == nil || isArray != p.isArray || isReal != (p.isReal() && !isArray) {
		panic(fmt.Sprintf("the parameter %s was given %T", p.declaration, value))
	}
	switch value := value.(type) {
	case Array:
		l.arrays, largest = append(l.arrays, value.Memory), value.Len()
		word(value.Offset)
	case int:
		word(value)
	case tensor.DType:
		word(int(value))
	case bool:
		word(count(value))
	case int64:
		l.numbers = binary.NativeEndian.AppendUint64(l.numbers, uint64(value))
	case float64:
		l.numbers = binary.NativeEndian.AppendUint64(l.numbers, math.Float64bits(value))
	case []int:
		list(value)
	case [2]int:
		list(value[:])
	}
	return largest
}

func count(b bool) int {
	if b {
		return 1
	}
	return 0
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

// split views a shape as [outer, length, inner] around an axis, which may count from the end.
func split(shape tensor.Shape, axis int) (outer, length, inner int) {
	axis = (axis + len(shape)) % len(shape)
	return shape[:axis].Len(), shape[axis], shape[axis+1:].Len()
}
