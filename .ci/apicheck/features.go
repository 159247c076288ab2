package main

import (
	"fmt"
	"go/constant"
	"go/types"
	"slices"
	"strings"

	"golang.org/x/exp/apidiff"
)

// features lists what a module exports, one feature a line, in the manner of Go's api/*.txt.
// It shows only what a program can depend on: no names of parameters, and none of types that it cannot name.
func features(module *apidiff.Module) []string {
	var lines []string
	for _, p := range module.Packages {
		l := lister{pkg: p, prefix: "pkg " + strings.TrimPrefix(p.Path(), module.Path+"/")}
		for _, name := range p.Scope().Names() {
			if object := p.Scope().Lookup(name); object.Exported() {
				l.object(object)
			}
		}
		lines = append(append(lines, l.prefix), l.lines...)
	}
	slices.Sort(lines)
	return lines
}

// A lister collects the features of one package.
type lister struct {
	pkg    *types.Package
	prefix string
	lines  []string
}

func (l *lister) add(format string, args ...any) {
	l.lines = append(l.lines, l.prefix+", "+fmt.Sprintf(format, args...))
}

func (l *lister) object(object types.Object) {
	switch object := object.(type) {
	case *types.Const:
		value := object.Val().ExactString()
		if object.Val().Kind() == constant.Float {
			value = object.Val().String() + " (" + value + ")"
		}
		l.add("const %s %s = %s", object.Name(), l.spell(object.Type()), value)
	case *types.Var:
		l.add("var %s %s", object.Name(), l.spell(object.Type()))
	case *types.Func:
		l.add("func %s%s", object.Name(), l.signature(object.Signature()))
	case *types.TypeName:
		l.typeName(object)
	}
}

func (l *lister) typeName(object *types.TypeName) {
	t, name := types.Unalias(object.Type()), object.Name()
	named, ok := t.(*types.Named)
	if !ok || object.IsAlias() && !isHidden(named.Obj()) { // an alias of a hidden type is the only place to list that
		l.add("type %s = %s", name, l.spell(t))
		return
	}
	declared := name + l.typeParameters(named.TypeParams())
	switch underlying := t.Underlying().(type) {
	case *types.Interface:
		l.add("type %s interface", declared)
		for _, element := range l.elements(underlying) {
			l.add("type %s interface, %s", declared, element)
		}
		return
	case *types.Struct:
		l.add("type %s struct", declared)
		for _, field := range l.fields(underlying) {
			l.add("type %s struct, %s", declared, field)
		}
		if types.Comparable(t) {
			l.add("type %s struct, comparable", declared)
		}
	default:
		l.add("type %s %s", declared, l.spell(underlying))
	}
	ofValue := types.NewMethodSet(t)
	for method := range types.NewMethodSet(types.NewPointer(t)).Methods() {
		if f := method.Obj(); f.Exported() {
			receiver := name
			if ofValue.Lookup(f.Pkg(), f.Name()) == nil {
				receiver = "*" + name
			}
			l.add("method (%s) %s%s", receiver, f.Name(), l.signature(method.Type().(*types.Signature)))
		}
	}
}

// fields returns the exported fields, with those that hidden embedded structs promote.
func (l *lister) fields(s *types.Struct) (fields []string) {
	for i := range s.NumFields() {
		field, tag := s.Field(i), ""
		if s.Tag(i) != "" {
			tag = " `" + s.Tag(i) + "`"
		}
		inner, isStruct := field.Type().Underlying().(*types.Struct)
		switch {
		case field.Exported() && field.Embedded():
			fields = append(fields, "embedded "+l.spell(field.Type())+tag)
		case field.Exported():
			fields = append(fields, field.Name()+" "+l.spell(field.Type())+tag)
		case field.Embedded() && isStruct:
			fields = append(fields, l.fields(inner)...)
		}
	}
	return fields
}

// elements returns an interface's methods and the terms of its type set.
func (l *lister) elements(t *types.Interface) (elements []string) {
	for method := range t.Methods() {
		if method.Exported() {
			elements = append(elements, method.Name()+l.signature(method.Signature()))
		} else {
			elements = append(elements, "unexported methods")
		}
	}
	for embedded := range t.EmbeddedTypes() {
		elements = append(elements, l.terms(embedded)...)
	}
	slices.Sort(elements)
	return slices.Compact(elements)
}

// terms flattens a constraint, so that it does not matter through which others it admits a type.
func (l *lister) terms(t types.Type) (terms []string) {
	switch underlying := t.Underlying().(type) {
	case *types.Union:
		for term := range underlying.Terms() {
			if term.Tilde() {
				terms = append(terms, "~"+l.spell(term.Type()))
			} else {
				terms = append(terms, l.terms(term.Type())...)
			}
		}
	case *types.Interface:
		if t == types.Universe.Lookup("comparable").Type() {
			return []string{"comparable"}
		}
		for embedded := range underlying.EmbeddedTypes() {
			terms = append(terms, l.terms(embedded)...)
		}
	default:
		terms = []string{l.spell(t)}
	}
	return terms
}

func isHidden(name *types.TypeName) bool {
	return name.Pkg() != nil && (!name.Exported() || isInternal(name.Pkg().Path()))
}

func (l *lister) spell(t types.Type) string {
	if alias, ok := t.(*types.Alias); ok && alias.Obj().Pkg() != nil && !isHidden(alias.Obj()) {
		if named, ok := types.Unalias(t).(*types.Named); ok && isHidden(named.Obj()) {
			return l.qualified(alias.Obj())
		}
	}
	switch t := types.Unalias(t).(type) {
	case *types.Basic:
		return types.Typ[t.Kind()].Name() // byte and uint8 are one type
	case *types.Named:
		if isHidden(t.Obj()) {
			return "unexported"
		}
		var arguments []string
		for argument := range t.TypeArgs().Types() {
			arguments = append(arguments, l.spell(argument))
		}
		return l.qualified(t.Obj()) + enclose("[", arguments, "]")
	case *types.TypeParam:
		return fmt.Sprintf("$%d", t.Index())
	case *types.Pointer:
		return "*" + l.spell(t.Elem())
	case *types.Slice:
		return "[]" + l.spell(t.Elem())
	case *types.Array:
		return fmt.Sprintf("[%d]%s", t.Len(), l.spell(t.Elem()))
	case *types.Map:
		return "map[" + l.spell(t.Key()) + "]" + l.spell(t.Elem())
	case *types.Chan:
		return [...]string{types.SendRecv: "chan ", types.SendOnly: "chan<- ", types.RecvOnly: "<-chan "}[t.Dir()] + l.spell(t.Elem())
	case *types.Signature:
		return "func" + l.signature(t)
	case *types.Struct:
		return "struct{" + strings.Join(l.fields(t), "; ") + "}"
	case *types.Interface:
		if t.Empty() {
			return "any"
		}
		return "interface{" + strings.Join(l.elements(t), "; ") + "}"
	default:
		panic(fmt.Sprintf("cannot spell a %T", t))
	}
}

func (l *lister) qualified(name *types.TypeName) string {
	if name.Pkg() == nil || name.Pkg() == l.pkg {
		return name.Name()
	}
	return name.Pkg().Name() + "." + name.Name()
}

func (l *lister) typeParameters(list *types.TypeParamList) string {
	var parameters []string
	for parameter := range list.TypeParams() {
		constraint := parameter.Constraint()
		if named, ok := types.Unalias(constraint).(*types.Named); ok && isHidden(named.Obj()) {
			constraint = named.Underlying() // callers depend on what it admits
		}
		parameters = append(parameters, l.spell(parameter)+" "+l.spell(constraint))
	}
	return enclose("[", parameters, "]")
}

func (l *lister) signature(s *types.Signature) string {
	parameters, results := l.tuple(s.Params()), l.tuple(s.Results())
	if last := len(parameters) - 1; s.Variadic() {
		parameters[last] = "..." + strings.TrimPrefix(parameters[last], "[]")
	}
	text := l.typeParameters(s.TypeParams()) + "(" + strings.Join(parameters, ", ") + ")"
	if len(results) == 1 {
		return text + " " + results[0]
	}
	return text + enclose(" (", results, ")")
}

func (l *lister) tuple(t *types.Tuple) (spelled []string) {
	for v := range t.Variables() {
		spelled = append(spelled, l.spell(v.Type()))
	}
	return spelled
}

// enclose writes a list between brackets, or nothing if it is empty.
func enclose(left string, list []string, right string) string {
	if len(list) == 0 {
		return ""
	}
	return left + strings.Join(list, ", ") + right
}
