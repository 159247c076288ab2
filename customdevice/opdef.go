package customdevice

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/internal/guard"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/tensor"
)

// The [OpDef.Operands] of ops that take no fixed number.
const (
	Variadic    = -1 // one or more
	AnyOperands = -2 // none or more
)

// An OpDef says what an op means. Definitions are a protocol between programs and devices: once one is in use, a
// change of meaning needs a new name. Without its functions, a definition serializes as JSON.
type OpDef struct {
	Name     string              `json:"name"`
	Doc      string              `json:"doc,omitempty"`
	Operands int                 `json:"operands"`
	Attrs    map[string]AttrKind `json:"attrs,omitempty"` // all are required

	// View marks an op whose one result holds the very elements of its first operand, so that a device may share them.
	View bool `json:"view,omitempty"`

	// Foreign marks an op whose operands stay where they are, and reach the device as Foreign or Host buffers.
	Foreign bool `json:"foreign,omitempty"`

	// Collective marks an op in which the replicas wait for each other. Its kernel meets them through [Site.Comm].
	Collective bool `json:"collective,omitempty"`
	// Pure marks an op whose results follow from its operands and attributes, and that has no other effect. A trace
	// may then drop it, share it, or compute it early. CPU devices store a trace's mirrored results once between
	// them only if all its registered ops are Pure, JointlyPure or collectives.
	Pure bool `json:"pure,omitempty"`
	// JointlyPure marks an op that is pure only over all replicas together: its results also follow from the replica's
	// index, or from the other replicas' operands. A trace may drop or share it on all alike, and never computes it early.
	JointlyPure bool `json:"jointly_pure,omitempty"`
	// FirstLike, if it is not 0, is the first of the operands, counted from 1, that lend only their types.
	FirstLike int `json:"first_like,omitempty"`

	// Shape gives the results' types on one replica, or says what is wrong with the operands. The results are
	// per-device if any operand is, or if the op is a collective. It must not keep or change its arguments.
	Shape func(attrs Attrs, operands []Type) ([]Type, error) `json:"-"`

	// Types takes the place of Shape for an op that has to see all replicas at once, or to set its results' kind.
	Types func(attrs Attrs, operands []Type, replicas int) ([]Type, error) `json:"-"`

	// Kernel, if set, computes the op for one replica in host memory.
	Kernel Kernel `json:"-"`

	// Decompose, if set, computes the op from simpler ones, for a device that declines it. It also gives the op its
	// gradient, unless that has a rule. For uneven shards it must then take shapes from operands, as FillLike does.
	Decompose func(b *Builder, op Op, operands []Buffer) []Buffer `json:"-"`
}

// A Kernel writes an op's results through [tensor.View]. It must not change the operands, or keep any tensor.
// Calls may overlap. The results of a registered op start as zeros.
type Kernel func(ctx context.Context, site Site, attrs Attrs, operands, results []*tensor.Tensor) error

// The table is replaced on each registration, so that lookups take no lock.
var (
	registering sync.Mutex
	definitions atomic.Pointer[map[string]*OpDef]
)

// Reads reports whether the op looks at the elements of an operand, counted from 0.
func (def *OpDef) Reads(operand int) bool { return def.FirstLike <= 0 || operand < def.FirstLike-1 }

func init() {
	table := map[string]*OpDef{OpCall: callDefinition()}
	for _, op := range catalog.All() {
		table[op.Name] = definitionOf(op)
	}
	definitions.Store(&table)
}

// Register defines an op for the whole process. It needs a name, either Shape or Types, and usually a Kernel.
//
// The name may be that of an op which has been built in since the first release, unless a step has used that. The name
// then means the new op, and the functions of package ops call theirs with a prefix, as in "lockstep.Sin".
func Register(def OpDef) error {
	if def.Name == "" || (def.Shape == nil) == (def.Types == nil) || def.Operands < AnyOperands {
		return invalid.Argument("op %q needs a Name, a count of Operands, and either Shape or Types", def.Name)
	}
	def.Attrs = maps.Clone(def.Attrs)
	if shape := def.Shape; shape != nil {
		def.Shape = func(attrs Attrs, operands []Type) ([]Type, error) {
			results, err := shape(attrs, operands)
			return slices.Clone(results), err
		}
	}
	if types := def.Types; types != nil {
		def.Types = func(attrs Attrs, operands []Type, replicas int) ([]Type, error) {
			results, err := types(attrs, operands, replicas)
			return slices.Clone(results), err
		}
	}
	if kernel := def.Kernel; kernel != nil {
		def.Kernel = func(ctx context.Context, site Site, attrs Attrs, operands, results []*tensor.Tensor) error {
			for _, result := range results {
				clear(result.Bytes())
			}
			if def.Collective {
				if err := site.ir().VoteHost(ctx); err != nil {
					return err
				}
			}
			return kernel(ctx, site, attrs, operands, results)
		}
	}
	registering.Lock()
	defer registering.Unlock()
	table := maps.Clone(*definitions.Load())
	if table[def.Name] != nil {
		if err := makeRoom(table, def.Name); err != nil {
			return err
		}
	}
	table[def.Name] = &def
	definitions.Store(&table)
	return nil
}

// makeRoom has the op that has a name yield it, and adds to the table what that is called instead.
func makeRoom(table map[string]*OpDef, name string) error {
	record := catalog.Of(name)
	if record.Twins() == nil {
		return tensor.Errorf(tensor.AlreadyExists, "op %q is already defined; choose another name", name)
	}
	for _, twin := range record.Twins() {
		table[twin.Name] = definitionOf(twin)
	}
	// Steps that are running may ask for a twin as soon as the name is yielded.
	before, withTwins := definitions.Load(), maps.Clone(table)
	definitions.Store(&withTwins)
	if !record.Yield() {
		definitions.Store(before)
		return tensor.Errorf(tensor.AlreadyExists, "a step has used the built-in op %q; register yours before that, or choose another name", name)
	}
	return nil
}

// LookupOp returns an op's definition, which must not be changed.
func LookupOp(name string) (*OpDef, error) {
	if def := (*definitions.Load())[name]; def != nil {
		return def, nil
	}
	return nil, tensor.Errorf(tensor.NotFound, "no op is named %q; define it with customdevice.Register", name)
}

func isCollective(name string) bool {
	def, err := LookupOp(name)
	return err == nil && def.Collective
}

// Ops returns every definition, in order of name. They must not be changed.
func Ops() []*OpDef {
	return slices.SortedFunc(maps.Values(*definitions.Load()), func(a, b *OpDef) int { return strings.Compare(a.Name, b.Name) })
}

// Infer checks an application of the op on a device of the given number of replicas, and returns its results' types.
func (def *OpDef) Infer(attrs Attrs, operands []Type, replicas int) (results []Type, err error) {
	defer guard.Recover(&err)
	if err := def.checkSignature(attrs, len(operands)); err != nil {
		return nil, err
	}
	kind, ragged := Mirrored, false
	if def.Collective {
		kind = PerDevice
	}
	for i := range operands {
		kind, ragged = max(kind, operands[i].Kind), ragged || operands[i].Ragged()
	}
	switch {
	case def.Types != nil:
		results, err = def.Types(attrs, operands, replicas)
	case ragged:
		results, err = def.inferEach(attrs, operands, replicas)
	default:
		results, err = def.Shape(attrs, operands)
		for i := range results {
			results[i].Kind = kind
		}
	}
	if err != nil {
		if tensor.CodeOf(err) == tensor.Unknown {
			err = invalid.Argument("%w", err)
		}
		return nil, err
	}
	for _, t := range results {
		if err := t.ir().Check(); err != nil {
			return nil, err
		}
	}
	return results, nil
}

func (def *OpDef) checkSignature(attrs Attrs, operands int) error {
	switch {
	case def.Operands == Variadic && operands == 0:
		return invalid.Argument("the op takes at least one operand")
	case def.Operands >= 0 && operands != def.Operands:
		return invalid.Argument("the op takes %d operands, not %d", def.Operands, operands)
	case len(attrs) == 0 && len(def.Attrs) == 0:
		return nil
	}
	matches := len(attrs) == len(def.Attrs)
	for name, kind := range def.Attrs {
		matches = matches && kindOfAttr(attrs[name]) == kind
	}
	if !matches {
		return invalid.Argument("the op takes the attributes %v, but was given %#v", def.Attrs, map[string]any(attrs))
	}
	return nil
}

// inferEach runs the shape rule for every replica.
func (def *OpDef) inferEach(attrs Attrs, operands []Type, replicas int) ([]Type, error) {
	var results []Type
	var shapes [][]tensor.Shape
	local := make([]Type, len(operands))
	for replica := range replicas {
		for i, t := range operands {
			local[i] = t.Part(replica, replica+1)
		}
		types, err := def.Shape(attrs, local)
		if err != nil {
			return nil, fmt.Errorf("on replica %d: %w", replica, err)
		}
		if replica == 0 {
			results, shapes = types, make([][]tensor.Shape, len(types))
		}
		if !slices.EqualFunc(types, results, func(a, b Type) bool { return a.DType == b.DType }) {
			return nil, tensor.Errorf(tensor.Internal, "the shape rule gives replica %d results of another number or type than replica 0", replica)
		}
		for i, t := range types {
			shapes[i] = append(shapes[i], t.Shape())
		}
	}
	for i, t := range results {
		results[i] = PerDeviceType(t.DType, shapes[i])
	}
	return results, nil
}
