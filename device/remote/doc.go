// Package remote runs devices in other processes, over gRPC.
//
// A [Worker] serves some devices. A program [Connect]s to a [Cluster] of workers, and uses their devices like its own,
// alone or as components of a parallel device. Ops are pipelined, a traced function is sent once, and collectives go
// from worker to worker.
//
// A worker trusts its clients to compute, and nothing else: it checks every message, and holds each to its limits.
// It listens beyond loopback only with TLS, and a token or client certificates.
package remote
