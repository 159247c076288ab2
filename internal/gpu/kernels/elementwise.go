package kernels

import (
	"fmt"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"weak"

	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

// loops has the first record of each elementwise loop, which gives it its name.
var loops = sync.OnceValue(func() map[kernel.Op]*catalog.Op {
	records := map[kernel.Op]*catalog.Op{}
	for _, record := range slices.Backward(catalog.All()) {
		if record.Loop != nil {
			records[*record.Loop] = record
		}
	}
	return records
})

// conditions are the ops that give bools, in C.
var conditions = map[kernel.Op]string{
	kernel.Equal: "%s == %s", kernel.NotEqual: "%s != %s", kernel.Less: "%s < %s", kernel.LessEqual: "%s <= %s",
	kernel.And: "%s && %s", kernel.Or: "%s || %s", kernel.Not: "!%s",
}

// expression returns the C for any op but a cast. The type is that of its last operand.
func expression(op kernel.Op, dtype tensor.DType, operands []any) string {
	switch {
	case conditions[op] != "":
		return fmt.Sprintf(conditions[op], operands...)
	case op == kernel.Where:
		return fmt.Sprintf("%s ? %s : %s", operands...)
	}
	return fmt.Sprintf("%s_%v(%s)", loops()[op].Name, dtype, fmt.Sprintf(strings.Repeat(", %s", len(operands))[2:], operands...))
}

// cases has, by type, the cases of the kernel that runs any one op.
var cases = sync.OnceValue(func() map[tensor.DType]string {
	all := map[tensor.DType]string{}
	for dtype := range cTypes {
		var lines []string
		for op, record := range loops() {
			if op == kernel.Cast || op != kernel.Where && !takes(record, dtype) {
				continue
			}
			operands, result := []any{"OPERAND(T, first)", "OPERAND(T, second)", "OPERAND(T, third)"}[:record.Operands], "T"
			if op == kernel.Where {
				operands[0] = "OPERAND(uchar, first)"
			}
			if conditions[op] != "" {
				result = "uchar"
			}
			lines = append(lines, fmt.Sprintf("case %3d: RESULT(%s) = %s; break;", op, result, expression(op, dtype, operands)))
		}
		slices.Sort(lines)
		all[dtype] = define("CASES", strings.Join(lines, " \\\n  "))
	}
	return all
})

// takes reports whether an elementwise op takes a type that kernels hold as the given one.
func takes(record *catalog.Op, dtype tensor.DType) bool {
	return record.DTypes[0].Has(dtype) || dtype == arithmetic(tensor.Bool) && record.DTypes[0].Has(tensor.Bool)
}

func elementwise(l *Launcher, c call) { l.apply(*c.record.Loop, c.out[0], c.in...) }

// apply runs one op on operands that broadcast to the result, which may be one of them.
func (l *Launcher) apply(op kernel.Op, out Array, in ...Array) {
	last := in[len(in)-1]
	switch {
	case out.Len() == 0:
		return
	case op == kernel.Cast:
		l.each(out.Len(), variant{kernel: "cast"}, arguments{"out": out, "x": last, "to": out.DType, "from": last.DType, "length": out.Len()})
		return
	case op.MayFail(out.DType):
		l.checkNoZeros(last, kernel.ErrDivisionByZero)
	}
	operands, strides := [3]Array{last, last, last}, [3][]int{}
	copy(operands[:], in)
	for i, a := range operands {
		strides[i] = stretched(a.Shape, out.Shape)
	}
	dtype := arithmetic(last.DType)
	newWalk(out.Shape, strides[:]...).launches(maxAxes, func(part walk, done int, starts []int) {
		l.each(part.length(), variant{kernel: "elementwise", dtype: dtype, defines: cases()[dtype]}, arguments{
			"op": int(op), "out": out.from(done),
			"first": operands[0].from(starts[0]), "second": operands[1].from(starts[1]), "third": operands[2].from(starts[2]),
		}, part.arguments("first_strides", "second_strides", "third_strides"))
	})
}

// A fusion is the kernel of a chain. Its source follows from the ops alone, so chains of any length share it.
type fusion struct {
	variant
	arrays []int    // the chain's index of each that the kernel takes
	names  []string // of those
}

// fusions has a *fusion for each chain, for as long as that lives.
var fusions sync.Map

// Chain runs several elementwise ops as one kernel. It finds the chain's arrays by their indices.
func (l *Launcher) Chain(c *kernel.Chain, array func(index int) Array) {
	key := weak.Make(c)
	known, ok := fusions.Load(key)
	if !ok {
		known = fuse(c)
		fusions.Store(key, known)
		runtime.AddCleanup(c, func(key weak.Pointer[kernel.Chain]) { fusions.Delete(key) }, key)
	}
	f, given := known.(*fusion), arguments{"length": c.Length, "period": max(c.Period, 1)}
	for i, index := range f.arrays {
		given[f.names[i]] = array(index)
	}
	l.each(c.Length, f.variant, given)
}

// A fuser writes the C of a chain.
type fuser struct {
	fusion
	parameters, statements []string
	values                 map[kernel.Place]string // the variable that holds what each place has now
}

// fuse has a thread read all of its operands before it writes, since a result may lie where one of those does.
func fuse(c *kernel.Chain) *fusion {
	f := fuser{values: map[kernel.Place]string{}}
	var dtypes []tensor.DType
	var stores []string
	f.loadAhead(c)
	for _, link := range c.Links {
		var operands []any
		for _, place := range link.Operands {
			operands = append(operands, f.load(place))
		}
		dtype := link.Operands[len(operands)-1].DType
		if link.Op == kernel.Cast {
			f.assign(link.Result, conversion(link.Result.DType, dtype, operands[0]))
		} else {
			f.assign(link.Result, expression(link.Op, arithmetic(dtype), operands))
			dtypes = append(dtypes, arithmetic(dtype))
		}
		if link.Result.Spacing != kernel.Temporary {
			stores = append(stores, fmt.Sprintf("%s[i] = %s;", f.parameter(link.Result), f.values[link.Result]))
		}
	}
	f.variant = variant{
		kernel: "chain", arrays: strings.Join(f.parameters, ", "),
		defines: opsOnAll(dtypes) + define("LINKS", strings.Join(append(f.statements, stores...), " \\\n  ")),
	}
	return &f.fusion
}

// loadAhead has the first float32 operands arrive together. A compiler would put off each load until after the divisions
// that come before its use.
func (f *fuser) loadAhead(c *kernel.Chain) {
	var needed []string
	written := map[kernel.Place]bool{}
	for _, link := range c.Links {
		for _, place := range link.Operands {
			isNew := !written[place] && f.values[place] == ""
			if isNew && place.Spacing == kernel.Whole && place.DType == tensor.Float32 && len(needed) < ahead {
				needed = append(needed, fmt.Sprintf("NEEDED(%s);", f.load(place)))
			}
		}
		written[link.Result] = true
	}
	f.statements = append(f.statements, needed...)
}

// load returns the variable that holds a place's element.
func (f *fuser) load(place kernel.Place) string {
	if f.values[place] == "" {
		index := map[kernel.Spacing]string{kernel.Whole: "i", kernel.Single: "0", kernel.Repeating: "i % period"}[place.Spacing]
		f.assign(place, fmt.Sprintf("%s[%s]", f.parameter(place), index))
	}
	return f.values[place]
}

func (f *fuser) assign(place kernel.Place, value string) {
	name := "value" + strconv.Itoa(len(f.statements))
	f.statements = append(f.statements, fmt.Sprintf("const %s %s = %s;", cTypes[arithmetic(place.DType)], name, value))
	f.values[place] = name
}

// parameter adds one for the array of a place.
func (f *fuser) parameter(place kernel.Place) string {
	name := "array" + strconv.Itoa(len(f.parameters))
	f.parameters = append(f.parameters, cTypes[arithmetic(place.DType)]+" *"+name)
	f.arrays, f.names = append(f.arrays, place.Index), append(f.names, name)
	return name
}

// conversion returns the C for a cast.
func conversion(to, from tensor.DType, operand any) string {
	bits := fmt.Sprintf("(%s)%s", cTypes[unsigned(from)], operand)
	if arithmetic(from).IsFloat() {
		bits = fmt.Sprintf("%s_bits(%s)", cTypes[from], operand)
	}
	bits = fmt.Sprintf("converted(%d, %d, %s)", to, from, bits)
	if arithmetic(to).IsFloat() {
		return fmt.Sprintf("bits_%s(%s)", cTypes[to], bits)
	}
	return fmt.Sprintf("(%s)%s", cTypes[arithmetic(to)], bits)
}

func rotate(l *Launcher, c call) {
	x, cosines, sines := c.in[0], c.in[1], c.in[2]
	if x.Len() == 0 {
		return
	}
	last := len(x.Shape) - 1
	width := x.Shape[last]
	newWalk(x.Shape[:last], stretched(cosines.Shape, x.Shape)).launches(maxAxes, func(part walk, done int, starts []int) {
		l.each(part.length()*width/2, variant{kernel: "rotate", dtype: x.DType}, arguments{
			"out": c.out[0].from(done * width), "x": x.from(done * width), "pairs": width / 2,
			"cosines": cosines.from(starts[0]), "sines": sines.from(starts[0]),
		}, part.arguments("strides"))
	})
}

// Combine sets a total to the all-reduce of some terms, along the tree of the collective.
func (l *Launcher) Combine(op kernel.Op, mean bool, total Array, terms []Array) {
	defer l.scope()()
	wide := total
	if catalog.IsHalf(total.DType) {
		wide = l.scratch(tensor.Float32, total.Shape...)
	}
	l.Assign(wide, l.subtree(op, wide, terms))
	if mean {
		divisor := l.scratch(wide.DType)
		l.Fill(divisor, float64(len(terms)))
		l.apply(kernel.Div, wide, wide, divisor)
	}
	if wide.DType != total.DType {
		l.apply(kernel.Cast, total, wide)
	}
}

// subtree returns the combination of some terms: in dst, or where it already lies.
func (l *Launcher) subtree(op kernel.Op, dst Array, terms []Array) Array {
	if len(terms) == 1 && terms[0].DType == dst.DType {
		return terms[0]
	}
	if len(terms) == 1 {
		l.apply(kernel.Cast, dst, terms[0])
		return dst
	}
	defer l.scope()()
	half := kernel.LeftOfTree(len(terms))
	left, right := l.subtree(op, dst, terms[:half]), terms[half]
	if len(terms) > half+1 || right.DType != dst.DType {
		right = l.subtree(op, l.scratch(dst.DType, dst.Shape...), terms[half:])
	}
	l.apply(op, dst, left, right)
	return dst
}
