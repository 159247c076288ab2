// Package backend is what the GPU engine asks of a vendor's API: memory, in-order queues, and a compiler for its C.
package backend

// A Dialect is a language that the engine's kernels can be written out in.
type Dialect uint8

// The dialects.
const (
	OpenCL Dialect = iota + 1
	CUDA
)

// Entry is the name of the one kernel in each source.
const Entry = "run"

// LocalMemory is the most bytes that the threads of a kernel's group share, and MaxThreads the most threads in a group.
const (
	LocalMemory = 48 << 10
	MaxThreads  = 256
)

// Properties describe a GPU. A driver can tell them without opening it.
type Properties struct {
	Model         string
	Memory        int64 // in bytes
	MaxAllocation int64
	Units         int // compute units, or multiprocessors
}

// Memory is a driver's name for an allocation on the GPU. It is never 0.
type Memory uintptr

// A Kernel is a driver's own form of one that it has loaded. It lasts until the driver is closed.
type Kernel any

// A Driver is one open GPU. Its methods, and those of its queues and events, may be called from any goroutines at once.
// Nothing is called during or after Close. Running out of memory is tensor.ResourceExhausted, and spoils nothing.
type Driver interface {
	Properties() Properties
	Dialect() Dialect

	// Toolchain names all that Compile's result depends on besides the source.
	Toolchain() string

	// Compile returns a binary that Load takes, in this process or a later one. Its arithmetic is that of IEEE 754, with
	// denormal numbers, and it fuses no product with a sum unless the source calls fma.
	Compile(source string) ([]byte, error)
	Load(binary []byte) (Kernel, error)

	// Allocate takes a positive size. Work that is queued may still use the memory that Free is given.
	Allocate(size int) (Memory, error)
	Free(Memory)

	// Pin returns page-locked host memory of a positive size. Unpin takes the same slice, which no queued work uses.
	Pin(size int) ([]byte, error)
	Unpin([]byte)

	// NewQueue returns a queue that lasts until the driver is closed. Queues do not wait for each other.
	NewQueue() (Queue, error)

	// Close waits for the queues, and releases them and the kernels. All memory has been freed and unpinned.
	Close() error
}

// A Queue runs its work in order. Its methods return without waiting for that.
type Queue interface {
	// Launch runs so many groups of so many threads, both positive. The kernel's parameters are a pointer for each
	// array, and then one struct whose bytes are numbers. Launch keeps neither slice.
	Launch(k Kernel, groups, threads int, arrays []Memory, numbers []byte) error

	// Write and Read copy from and to a part of pinned memory, which is not empty. The offset is in bytes.
	Write(dst Memory, offset int, src []byte) error
	Read(dst []byte, src Memory, offset int) error

	// Mark returns an event for the work so far, and sees to it that this work starts.
	Mark() (Event, error)
}

// An Event is a place in a queue.
type Event interface {
	// Wait returns when the work before the event has finished or failed. It is called exactly once, and frees the event.
	Wait() error
}

// A Multiplier is a queue that has a vendor's products of float32 matrices, which the user has chosen over ours.
type Multiplier interface {
	Multiply(Product) error
}

// A Product sets C to A·B, or adds that to C, for each of a batch. None of its lengths is 0.
type Product struct {
	A, B, C              Matrices // C is not transposed
	Rows, Columns, Depth int
	Batch                int
	Accumulate           bool
}

// Matrices lie evenly apart in one allocation. Each is stored row by row or, if transposed, column by column.
type Matrices struct {
	Memory     Memory
	Offset     int // in bytes
	Transposed bool
	Stride     int // elements from one stored row or column to the next; at least its length
	Step       int // elements from one matrix to the next; 0 if one stands for all
}
