// Package protocol holds the messages between clients and workers. To regenerate it, install protoc, protoc-gen-go and
// protoc-gen-go-grpc, and run in this folder:
//
//	protoc --go_out=. --go_opt=paths=source_relative --go-grpc_out=. --go-grpc_opt=paths=source_relative worker.proto
package protocol
