// Package customdevice is the contract between programs and the devices that run them.
//
// A [Device] copies tensors in and out, executes ops, and frees buffers. An [Op] is a plain value, so a wrapper
// can forward ops that were invented after it was written. Types, shapes, gradients and fallback are worked out
// above the device: one that only copies in and out can already run everything.
//
//   - To watch or change the calls to a device, wrap it with [Intercept].
//   - To give a device a goroutine and a queue, wrap it with [NewAsync].
//   - To count or refuse the ops that a device leaves to the host, wrap it with [NewFallback].
//   - To run a traced function in your own way, accept the op Call and read its [Graph].
//   - To define an op, [Register] its shape rule and kernel.
//
// Wrappers own what they wrap: closing one closes the device beneath it.
package customdevice
