package wire

import (
	"encoding/binary"
	"encoding/json"
	"hash/fnv"
	"slices"
	"unicode/utf8"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote/internal/protocol"
	"github.com/lockstep/lockstep/tensor"
)

// Version is that of the protocol.
const Version = 1

// OpHashes sums up what each op means, apart from its description.
func OpHashes() map[string]uint64 {
	hashes := map[string]uint64{}
	for _, def := range customdevice.Ops() {
		bare, hash := *def, fnv.New64a()
		// Version 1 of the protocol counts these as pure. Only compilers ask, and the client compiles a trace.
		bare.Pure = def.Pure || def.JointlyPure || slices.Contains([]string{"Assert", "Barrier", "DestroyVariable"}, def.Name)
		bare.JointlyPure = false
		bare.Doc = ""
		err := json.NewEncoder(hash).Encode(bare)
		if err == nil && utf8.ValidString(def.Name) {
			hashes[def.Name] = hash.Sum64()
		}
	}
	return hashes
}

// CheckHello is the same on both sides. An op that only one side knows runs in the client.
func CheckHello(hello *protocol.Hello) error {
	if hello.GetVersion() != Version {
		return tensor.Errorf(tensor.FailedPrecondition, "the two sides speak protocol versions %d and %d; run one version of lockstep on both", Version, hello.GetVersion())
	}
	if binary.NativeEndian.Uint16([]byte{1, 0}) != 1 {
		return tensor.Errorf(tensor.Unimplemented, "remote devices need a little-endian machine")
	}
	for name, hash := range OpHashes() {
		if other, known := hello.Ops[name]; known && other != hash {
			return tensor.Errorf(tensor.FailedPrecondition, "the two sides define op %q differently; build both from the same source", name)
		}
	}
	return nil
}
