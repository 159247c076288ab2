// Package wire holds what a client and a worker must agree on: how values become messages, the handshake, and the
// limits. Decoding trusts nothing: whatever comes back without an error is sound.
package wire
