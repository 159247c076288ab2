// Package pb holds the messages of an ONNX file. To regenerate it, install protoc and protoc-gen-go, and run in this folder:
//
//	protoc --go_out=. --go_opt=paths=source_relative lockstep_onnx.proto
package pb
