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

// mlpTurn returns a function that trains one MLP for 60 more steps, with 128 examples on each replica.
func mlpTurn(b *testing.B, cores int, replicas []customdevice.Device) func() float64 {
	const steps, examples = 60, 128
	training, _, err := loadData("")
	kit.OK(b, err)
	for _, field := range []**tensor.Tensor{&training.images, &training.labels} { // whole batches only
		shape := (*field).Shape()
		shape[0] *= 16
		repeated := kit.Must(tensor.WrapBytes(tensor.Uint8, shape, bytes.Repeat((*field).Bytes(), 16)))
		*field = kit.Must(repeated.Rows(0, 30*1024))
	}
	device := kit.Over(b, replicas...)
	network, parameters, err := nn.Build(b.Context(), device, 0, mlp)
	kit.OK(b, err)
	job := train.Job{
		Device: device, Data: kit.Must(dataset.NewTable(training.fields(), examples*len(replicas), dataset.WithShuffle(0))),
		Optimizer: kit.Must(train.NewSGD(b.Context(), parameters, train.WithMomentum(0.9))), Schedule: train.Constant(0.01), Steps: 10 + steps,
		Loss: func(s *ops.Scope, in []ops.Handle) ops.Handle {
			return ops.CrossEntropy(s, network.Forward(s, in[0]), in[1])
		},
	}
	return func() float64 {
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(cores))
		return kit.StepsPerSecond(b, job, 10) * float64(examples*len(replicas))
	}
}

func BenchmarkScaling(b *testing.B) {
	ratios := kit.Ratios(b, mlpTurn(b, 2, cpu.Devices(2)), mlpTurn(b, 1, cpu.Devices(1)), mlpTurn(b, 2, cpu.Devices(8)))
	b.ReportMetric(1/ratios[1], "2-replicas/1")
	b.ReportMetric(ratios[2], "8-replicas/2")
}

func BenchmarkRecording(b *testing.B) {
	logged := []customdevice.Device{logging.New(cpu.New(0)), logging.New(cpu.New(1))}
	b.ReportMetric(100*(1-kit.Ratios(b, mlpTurn(b, 2, cpu.Devices(2)), mlpTurn(b, 2, logged))[1]), "%-of-speed-lost")
}
