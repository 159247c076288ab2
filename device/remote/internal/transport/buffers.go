package transport

import "github.com/lockstep/lockstep/internal/ccl"

// frames is the collectives' pool as gRPC wants one, so that what has been sent comes back. Its memory is not cleared.
type frames struct{}

func (frames) Get(length int) *[]byte { return new(ccl.NewFrame(length).Bytes) }

func (frames) Put(data *[]byte) { ccl.AdoptFrame(*data).Release() }
