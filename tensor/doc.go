// Package tensor holds what every other package of lockstep speaks in: element types, shapes, tensors in host
// memory, and error codes.
//
// A [Tensor] never changes once it is made, so it can be shared between goroutines and handed to devices freely.
// [New], [From] and [Values] copy. [Wrap], [WrapBytes], [View] and [Tensor.Bytes] are the no-copy forms: they share
// memory with the caller, who must not write to it while anyone else uses the tensor.
package tensor
