// Package transport carries messages between processes over gRPC: it listens and dials, checks tokens and certificates,
// batches what is sent, and notices silence. It knows nothing of devices.
package transport
