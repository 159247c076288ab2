package function

import (
	"hash/maphash"
	"runtime"
	"sync"
	"weak"

	"github.com/lockstep/lockstep/internal/clone"
	"github.com/lockstep/lockstep/tensor"
)

// constants finds the large constants of all traces by their contents, and keeps none of them alive.
var constants = struct {
	seed  maphash.Seed
	mu    sync.Mutex // guards byKey
	byKey map[constantKey]weak.Pointer[tensor.Tensor]
}{seed: maphash.MakeSeed(), byKey: map[constantKey]weak.Pointer[tensor.Tensor]{}}

type constantKey struct {
	dtype tensor.DType
	shape string
	hash  uint64
}

func isLarge(t *tensor.Tensor) bool { return len(t.Bytes()) > smallBytes }

// constantCopy returns a copy of t that never changes. Large ones that are equal are the same.
func constantCopy(t *tensor.Tensor) (*tensor.Tensor, error) {
	if !isLarge(t) {
		return clone.Tensor(t)
	}
	key := constantKey{t.DType(), t.Shape().String(), maphash.Bytes(constants.seed, t.Bytes())}
	constants.mu.Lock()
	defer constants.mu.Unlock()
	if known := constants.byKey[key].Value(); known.Equal(t) {
		return known, nil
	}
	own, err := clone.Tensor(t)
	if err != nil {
		return nil, err
	}
	constants.byKey[key] = weak.Make(own)
	runtime.AddCleanup(own, forgetConstant, key)
	return own, nil
}

func forgetConstant(key constantKey) {
	constants.mu.Lock()
	defer constants.mu.Unlock()
	if constants.byKey[key].Value() == nil { // and so has not been made again
		delete(constants.byKey, key)
	}
}
