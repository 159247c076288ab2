// Package catalog defines the built-in ops: a file for each family, and in it one record for each op. A record holds all
// that the library assumes of an op. Only rewrites of particular ops, and translations for other runtimes, go by name;
// they leave alone a name that they do not know.
//
// Every program links every record, since a device takes any op by name. So the helpers that most records call are never
// inlined: the compiler would copy them, and their closures, into each.
package catalog

import (
	"context"
	"slices"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/internal/ir"
	"github.com/lockstep/lockstep/internal/kernel"
	"github.com/lockstep/lockstep/tensor"
)

type (
	// A Type is that of an operand or result.
	Type = ir.Type
	// Attrs are those of a call.
	Attrs = ir.Attrs
	// A Value is an operand or result in a decomposition or gradient.
	Value = ir.Value
)

// An Op is the record of one op. The fields that customdevice.OpDef has too mean what they do there.
// The zero value of each field is the cautious or the common case.
type Op struct {
	Name string
	Doc  string // for those who implement it, who know the operands as a, b and c

	// Func, if set, has `go generate` write the op's function in package ops. It is the function's doc comment, with
	// its operands after its name: "Add(a, b) returns a + b."
	Func string

	// The signature.
	Operands int
	Attrs    attrKinds
	Optional []Optional // in the order in which the op gained them
	DTypes   []DTypes   // legal for each operand in turn, with the rest left to the shape rule; one stands for all variadic ones

	// The effects.
	Effect         Effect
	Collective     bool
	Routes         bool // it is a collective that does more over one replica than hand on its operands
	View           bool
	Foreign        bool
	ForeignResults bool // its results belong to other devices
	FirstLike      int  // if not 0, the first of the operands, counted from 1, that lend only their types
	FirstConstant  int  // likewise for those that get no gradient

	// The shape rule: either Shape or Types.
	Shape func(attrs Attrs, in []Type) ([]Type, error)
	Types func(attrs Attrs, in []Type, replicas int) ([]Type, error)
	// Alone restates a call for a worker, which knows the shapes of only one replica, as one in which every replica has
	// its operands. If an op with Types has none, its kernel has to check that it has filled its results.
	Alone func(attrs Attrs, site ir.Site) (Attrs, ir.Site, error)

	// How it is computed: by a kernel, by simpler ops, or both. Without a Gradient, its decomposition is differentiated.
	Kernel    Kernel
	Decompose func(b builder, c Call) []Value
	Gradient  func(b builder, c Backward) []Value
	// OnShards computes it without gathering its sharded operands, or returns nil.
	OnShards func(b builder, c ShardedCall) []Value
	// Residuals counts the last results, which are saved for the Gradient. It is given none of theirs: where one of them has a
	// gradient, as on the way to a second derivative, the decomposition is differentiated instead.
	Residuals int

	// What compilers may assume.
	Loop       *kernel.Op // the elementwise loop that is its kernel, and can join a chain
	Folds      *kernel.Op // the loop by which it reduces axes
	Product    Product    // its kernel, for a product that can take an epilogue
	InPlace    bool       // each result may have the memory of the operand in its place
	Infallible bool       // its kernel does not fail, so an empty result needs no operands
	Source     bool       // it fills its result without reading an operand of that type
	Literal    bool       // its elements are in its attributes
	Assigns    bool       // its result is a variable's next value
	Gathers    bool       // it is a collective whose result is every replica's operand, one after another
	Scatters   bool       // it is a collective that leaves each replica a part of a sum
	Rows       RowRole    // its part in an update of some rows

	// Subsumes names an op whose result this one gives as its first, from its first operands and with the same bits.
	Subsumes string

	Overwrites   map[int]int                                           // by result: the operand whose memory it may have, where that is not the one in its place
	ChecksFinite bool                                                  // it asks only whether all elements of its operands are finite
	Transposes   func(Attrs) (left, right bool)                        // set for a product of matrices
	Window       func(attrs Attrs, filters tensor.Shape) kernel.Window // set for a convolution
	Rearranges   func(Attrs, kernel.Layout) kernel.Layout              // set if its result is some of its one operand's elements
	Joins        func(Attrs) (axis int)                                // set if its result is its operands one after another
	Combines     func(Attrs) collective.Reduction                      // set for an all-reduce

	// How it treats the examples of a batch, so that a loss which spans a micro-batch can be refused.
	Follow func(f Flow) (axis int, combines bool)
	Linear func(f Flow, operand int) bool

	defaults Attrs  // of the optional attributes that this revision does not have
	versions []*Op  // all of its revisions, from the first
	claim    *claim // nil if its name is reserved
}

type attrKinds = map[string]ir.AttrKind

// Variadic is the count of operands of an op that takes one or more.
const Variadic = -1

// An Effect says what a compiler may do with an op.
type Effect uint8

// The effects. A pure collective is so only over all replicas together, like an op that is ByReplica.
const (
	Pure      Effect = iota // its results follow from its operands and attributes
	Notice                  // pure, but it tells devices of a variable, so it is neither folded nor skipped
	ByReplica               // its results also follow from the replica's index
	Impure                  // it is run for its effect
)

// A Kernel computes an op for one replica in host memory. It writes all of each result.
type Kernel func(ctx context.Context, site ir.Site, attrs Attrs, in, out []*tensor.Tensor) error

// A Product is a kernel with two operands and one result, which it finishes with an epilogue.
type Product func(ctx context.Context, attrs Attrs, out, a, b *tensor.Tensor, epilogue kernel.Epilogue) error

// These are complete once the package is initialized.
var (
	records = map[string]*Op{}
	ordered []*Op
)

func init() {
	define(slices.Concat(elementwiseOps(), sourceOps(), layoutOps(), indexingOps(), reductionOps(),
		rearrangingOps(), elementOps(), orderedOps(), resizeOps(), rowOps(), routingOps(),
		matMulOps(), wideningOps(), windowOps(), recurrentOps(), softmaxOps(), placementOps(), collectiveOps(), exchangeOps(), variableOps(),
		activationOps(), rowNormOps(), channelNormOps(), attentionOps(), rotaryOps(), linearLossOps())...)
}

func define(ops ...Op) {
	for _, op := range ops {
		for _, revision := range op.revisions() {
			records[revision.Name] = revision
			ordered = append(ordered, revision)
		}
		defineTwin(op)
	}
}

// All returns every record, family by family. They must not be changed.
func All() []*Op { return ordered }

var blank Op

// Of returns an op's record. For one that a program has registered it is blank, which assumes nothing.
func Of(name string) *Op {
	if op := records[name]; op != nil && !op.hasYielded() {
		return op
	}
	return &blank
}

// Infer runs the shape rule, and checks the element types. Shape sees one replica, and Types the given number.
func (op *Op) Infer(attrs Attrs, in []Type, replicas int) (results []Type, err error) {
	attrs = op.complete(attrs)
	if op.Types != nil {
		results, err = op.Types(attrs, in, replicas)
	} else {
		results, err = op.Shape(attrs, in)
	}
	if err != nil {
		return nil, err
	}
	return results, op.checkDTypes(in)
}

// BuiltIn reports whether the record is not the blank one.
func (op *Op) BuiltIn() bool { return op != &blank }

// Waits returns how the op may wait for other replicas. It takes what the op's definition says, since the record may be blank.
func (op *Op) Waits(collective, pure bool) ir.Waits {
	switch {
	case collective:
		return ir.InCollective
	case pure || op.BuiltIn():
		return 0
	}
	return ir.ForAnything
}

// HasEffect reports whether the op keeps its place among the collectives and the other ops that have one.
func (op *Op) HasEffect() bool { return op.Effect == Impure || op.Collective || !op.BuiltIn() }

// CrossesDevices reports whether the op's operands or results are on another device than the one that runs it.
func (op *Op) CrossesDevices() bool { return op.Foreign || op.ForeignResults }

// StopsGradient reports whether an operand, counted from 0, gets no gradient although the op reads it.
func (op *Op) StopsGradient(operand int) bool {
	return op.FirstConstant > 0 && operand >= op.FirstConstant-1
}
