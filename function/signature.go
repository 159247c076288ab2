package function

import (
	"encoding/binary"
	"slices"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/step"
	"github.com/lockstep/lockstep/ops"
)

// A form is all that a trace depends on, and so all that it takes to trace the body again.
type form struct {
	step.Setting
	types   []customdevice.Type // zero for a zero Handle
	sharded []bool
	firsts  []int // where each argument first appears
}

func formOf(s *ops.Scope, args []ops.Handle) form {
	f := form{Setting: engine(s).Setting(), firsts: firstsOf(args)}
	for _, arg := range args {
		f.types, f.sharded = append(f.types, arg.Type()), append(f.sharded, step.Handle(arg).Sharded())
	}
	return f
}

func firstsOf(args []ops.Handle) []int {
	firsts, seen := make([]int, len(args)), make(map[ops.Handle]int, len(args))
	for i, arg := range slices.Backward(args) {
		seen[arg] = i
	}
	for i, arg := range args {
		firsts[i] = seen[arg]
	}
	return firsts
}

// A signature is a form as a key.
type signature struct {
	step.Setting
	arguments string
}

// shardedKind stands in a signature for the kind of a sharded argument.
const shardedKind = 0xff

func signatureOf(s *ops.Scope, args []ops.Handle) signature {
	text := make([]byte, 0, 128)
	for i, first := range firstsOf(args) {
		t := args[i].Type()
		text = append(binary.AppendUvarint(text, uint64(first)), byte(t.DType), byte(t.Kind))
		if step.Handle(args[i]).Sharded() {
			text[len(text)-1] = shardedKind
		}
		shapes := 1
		if t.Ragged() {
			shapes = customdevice.Replicas(s.Device())
		}
		for replica := range shapes {
			text = binary.AppendUvarint(text, uint64(len(t.ShapeOn(replica))+1))
			for _, length := range t.ShapeOn(replica) {
				text = binary.AppendUvarint(text, uint64(length))
			}
		}
		text = append(text, 0)
	}
	return signature{engine(s).Setting(), string(text)}
}
