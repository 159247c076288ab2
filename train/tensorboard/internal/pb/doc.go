// Package pb holds the messages of an event file. To regenerate it, install protoc and protoc-gen-go, and run in this folder:
//
//	protoc --go_out=. --go_opt=paths=source_relative lockstep_tensorboard.proto
package pb
