package wire

import (
	"encoding/binary"
	"encoding/json"
	"hash/fnv"
	"slices"
	"unicode/utf8"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/internal/catalog"
	"github.com/lockstep/lockstep/tensor"
)

// Version is that of the protocol.
const Version = 1

// OpHashes sums up what each op means, apart from its description.
func OpHashes() map[string]uint64 {
	hashes := map[string]uint64{}
	for _, def := range customdevice.Ops() {
		if hash, ok := hashOf(def); ok {
			hashes[def.Name] = hash
		}
	}
	return hashes
}

func hashOf(def *customdevice.OpDef) (sum uint64, ok bool) {
	bare, hash := *def, fnv.New64a()
	// Version 1 of the protocol counts these as pure. Only compilers ask, and the client compiles a trace.
	bare.Pure = def.Pure || def.JointlyPure || slices.Contains([]string{"Assert", "Barrier", "DestroyVariable"}, def.Name)
	bare.JointlyPure = false
	bare.Doc = ""
	if catalog.Of(def.Name).Twins() != nil { // a registered op of its name may differ in nothing but its functions
		bare.Name = catalog.TwinName(def.Name)
	}
	err := json.NewEncoder(hash).Encode(bare)
	return hash.Sum64(), err == nil && utf8.ValidString(def.Name)
}

// yielded reports for each side whether a built-in op has left its name to a registered one.
func yielded(hello *protocol.Hello, op string) (here, there bool) {
	_, there = hello.Ops[catalog.TwinName(op)]
	return catalog.Own(op) != op, there
}

// Knows reports whether the other side means the same op by a name. This side may have registered it since the hello.
func Knows(hello *protocol.Hello, op string) bool {
	other, known := hello.Ops[op]
	if here, there := yielded(hello, op); !known || !here && !there {
		return known
	}
	def, err := customdevice.LookupOp(op)
	if err != nil {
		return false
	}
	hash, ok := hashOf(def)
	return ok && hash == other
}

// CheckHello is the same on both sides. An op that only one side knows, or has registered, runs in the client.
func CheckHello(hello *protocol.Hello) error {
	if hello.GetVersion() != Version {
		return tensor.Errorf(tensor.FailedPrecondition, "the two sides speak protocol versions %d and %d; run one version of lockstep on both", Version, hello.GetVersion())
	}
	if binary.NativeEndian.Uint16([]byte{1, 0}) != 1 {
		return tensor.Errorf(tensor.Unimplemented, "remote devices need a little-endian machine")
	}
	for name, hash := range OpHashes() {
		here, there := yielded(hello, name)
		if other, known := hello.Ops[name]; known && other != hash && here == there {
			return tensor.Errorf(tensor.FailedPrecondition, "the two sides define op %q differently; build both from the same source", name)
		}
	}
	return nil
}
