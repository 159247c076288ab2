package main

import (
	"fmt"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/device/cuda"
	"github.com/lockstep/lockstep/device/opencl"
)

type hardware struct{ kind, cublas string }

var precisions = map[string]cuda.Precision{"float32": cuda.Float32, "tf32": cuda.TF32, "bfloat16": cuda.BFloat16}

// open returns a device for each replica.
func (h hardware) open(replicas int) ([]customdevice.Device, error) {
	precision, known := precisions[h.cublas]
	switch {
	case h.kind == "cuda" && known:
		return cuda.Devices(replicas, cuda.WithCuBLAS(precision))
	case h.cublas != "":
		return nil, fmt.Errorf("--cublas is %q; it must be float32, tf32 or bfloat16, and come with --device cuda", h.cublas)
	case h.kind == "cuda":
		return cuda.Devices(replicas)
	case h.kind == "opencl":
		return opencl.Devices(replicas)
	case h.kind == "cpu":
		return cpu.Devices(replicas), nil
	}
	return nil, fmt.Errorf("there is no device %q; use cpu, cuda or opencl", h.kind)
}
