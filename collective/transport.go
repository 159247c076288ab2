package collective

import (
	"context"

	"github.com/lockstep/lockstep/internal/ccl"
	"github.com/lockstep/lockstep/tensor"
)

// MaxMessage is the size of the largest message that a [Transport] has to carry.
const MaxMessage = headerSize + maxPayload

const headerSize, maxPayload = ccl.HeaderSize, ccl.MaxPayload

// A Transport carries one member's messages to and from the others. Between any two members, each message arrives
// whole, once, and in order. It knows nothing of collectives: matching, checking, chunking and reporting failures
// are all done above it. testutil.TestTransport checks one.
type Transport interface {
	// Rank and Size place this member in its group. They never change.
	Rank() int
	Size() int

	// Send sends header and payload, one after the other, as one message to another member. It may wait until that
	// member receives, but must end when ctx does, having sent the whole message or none of it. It must not change
	// the slices, or use them after it returns. Calls may overlap with each other and with Receive.
	Send(ctx context.Context, to int, header, payload []byte) error

	// Receive waits for a message from any member, and copies it into buffer, which holds MaxMessage bytes.
	// Calls do not overlap. If a member has closed or cannot be reached, Receive says so once, after that member's
	// last message, by returning its rank with an error. With any other error, such as the end of ctx, from is -1.
	Receive(ctx context.Context, buffer []byte) (from, size int, err error)

	// Close frees the transport. Messages that have been sent must still be delivered.
	Close() error
}

// An AllReducer is the optional interface of a transport that has an all-reduce of its own. That is used once the
// members have agreed on a call, in a group of one member for each end of the transport. Results then follow its order
// of additions.
type AllReducer interface {
	// Reduces reports whether it does such a reduction. The answer must be the same on all members.
	Reduces(tensor.DType, Reduction) bool
	// AllReduce must end when ctx does, and then be done with the slices, which are not empty and may be the same.
	// All members of one call pass one key.
	AllReduce(ctx context.Context, key uint64, dst, src []byte, dtype tensor.DType, reduction Reduction) error
}

// Connect joins a group over a transport, which it takes over. The member must call [Comm.Leave] when it is done.
// [RunOver] does both.
func Connect(t Transport, options ...Option) (*Comm, error) {
	c, err := ccl.Connect(networkOf(t), ccl.Configure(options))
	return (*Comm)(c), err
}

func networkOf(t Transport) ccl.Network {
	network := ccl.Network{Transport: t}
	if reducer, ok := t.(AllReducer); ok {
		network.Native = nativeReducer{reducer}
	}
	return network
}

// A nativeReducer converts the engine's reductions for an AllReducer.
type nativeReducer struct{ reducer AllReducer }

func (n nativeReducer) Reduces(dtype tensor.DType, reduction ccl.Reduction) bool {
	return n.reducer.Reduces(dtype, Reduction(reduction))
}

func (n nativeReducer) AllReduce(ctx context.Context, key uint64, dst, src []byte, dtype tensor.DType, reduction ccl.Reduction) error {
	return n.reducer.AllReduce(ctx, key, dst, src, dtype, Reduction(reduction))
}
