package main

import (
	"bytes"
	"runtime"
	"testing"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/logging"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
)

// mlpTurn returns a function that trains one MLP for 60 more steps, in batches of the given size.
func mlpTurn(b *testing.B, cores, batch int, replicas []customdevice.Device) func() float64 {
	const steps = 60
	training, _ := sampleExamples(b)
	for _, field := range []**tensor.Tensor{&training.tensors[0], &training.tensors[1]} { // whole batches only
		shape := (*field).Shape()
		shape[0] *= 16
		repeated := kit.Must(tensor.WrapBytes(tensor.Uint8, shape, bytes.Repeat((*field).Bytes(), 16)))
		*field = kit.Must(repeated.Rows(0, 30*1024))
	}
	device := kit.Over(b, replicas...)
	network, parameters, err := nn.Build(b.Context(), device, 0, mlp)
	kit.OK(b, err)
	job := train.Job{
		Device: device, Data: kit.Must(dataset.NewTable(training.fields(), batch, dataset.WithShuffle(0))),
		Optimizer: kit.Must(train.NewSGD(b.Context(), parameters, train.WithMomentum(0.9))), Schedule: train.Constant(0.01), Steps: 10 + steps,
		Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
			return ops.CrossEntropy(s, network.Forward(s, in[0]), in[1])
		},
	}
	return func() float64 {
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(cores))
		return kit.StepsPerSecond(b, job, 10) * float64(batch)
	}
}

func BenchmarkScaling(b *testing.B) {
	const each = 128 // examples on a replica
	ratios := kit.Ratios(b,
		mlpTurn(b, 2, 2*each, cpu.Devices(2)), mlpTurn(b, 1, each, cpu.Devices(1, cpu.WithThreads(1))), mlpTurn(b, 2, 8*each, cpu.Devices(8)))
	b.ReportMetric(1/ratios[1], "2-replicas/1")
	b.ReportMetric(ratios[2], "8-replicas/2")
}

func BenchmarkReplicasOfOneBatch(b *testing.B) {
	ratios := kit.Ratios(b, mlpTurn(b, 2, 256, cpu.Devices(2)), mlpTurn(b, 2, 256, cpu.Devices(16)), mlpTurn(b, 2, 256, cpu.Devices(64)))
	b.ReportMetric(ratios[1], "16-replicas/2")
	b.ReportMetric(ratios[2], "64-replicas/2")
}

func BenchmarkCoresOfOneReplica(b *testing.B) {
	b.ReportMetric(kit.Ratios(b, mlpTurn(b, 1, 256, cpu.Devices(1)), mlpTurn(b, 2, 256, cpu.Devices(1)))[1], "2-cores/1")
}

func BenchmarkRecording(b *testing.B) {
	wrapped := []customdevice.Device{kit.Must(customdevice.NewFallback(cpu.New(0))), kit.Must(customdevice.NewFallback(cpu.New(1)))}
	logged := []customdevice.Device{logging.New(cpu.New(0)), logging.New(cpu.New(1))}
	ratios := kit.Ratios(b, mlpTurn(b, 2, 256, cpu.Devices(2)), mlpTurn(b, 2, 256, wrapped), mlpTurn(b, 2, 256, logged))
	b.ReportMetric(ratios[1], "wrapped/plain")
	b.ReportMetric(ratios[2], "logged/plain")
}
