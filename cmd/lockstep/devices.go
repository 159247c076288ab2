package main

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/device/cuda"
	"github.com/lockstep/lockstep/device/opencl"
	"github.com/lockstep/lockstep/device/plugin"
	"github.com/lockstep/lockstep/device/tensorflow"
	"github.com/lockstep/lockstep/internal/launcher"
	"github.com/lockstep/lockstep/tensor"
)

// deviceFlags say what this process's replicas run on.
type deviceFlags struct{ kind, cublas, plugin string }

func (f *deviceFlags) addTo(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.kind, "device", "cpu", "what to compute on: cpu, cuda, opencl, or tensorflow for its accelerators or else its CPUs")
	cmd.Flags().StringVar(&f.cublas, "cublas", "", "with --device cuda, leave products to cuBLAS in this `precision`: float32, tf32 or bfloat16; it gives up the CPU's bits")
	cmd.Flags().StringVar(&f.plugin, "plugin", "", "`file` of a plug-in to compute on, in place of --device")
	cmd.MarkFlagsMutuallyExclusive("device", "plugin")
}

// open returns from one up to count devices, and the name of their kernels. Each has the memory limit, unless that is nil.
// A GPU is listed once for each replica that it is to hold.
func (f *deviceFlags) open(count int, limit *int64) (devices []customdevice.Device, kernels string, err error) {
	switch {
	case f.cublas != "" && f.kind != "cuda":
		return nil, "", errors.New("--cublas is for NVIDIA's GPUs; add --device cuda, or leave it out")
	case f.plugin != "":
		devices, err = plugin.Open(f.plugin)
		if err != nil {
			return nil, "", err
		}
		if len(devices) == 0 {
			return nil, "", fmt.Errorf("the plug-in %q has found no device on this machine", f.plugin)
		}
		devices, err = takeShare(devices, count)
		return devices, "plugin", err
	case f.kind == "cpu":
		return cpu.Devices(count, limited(cpu.WithMemoryLimit, limit)), cpu.Kernels(), nil
	case f.kind == "opencl":
		devices, err = opencl.Devices(count, limited(opencl.WithMemoryLimit, limit))
		return devices, f.kind, err
	case f.kind == "cuda":
		return f.openCUDA(count, limited(cuda.WithMemoryLimit, limit))
	case f.kind == "tensorflow":
		devices, err = tensorflow.Open(tensorflow.WithCPUs(count))
		if err != nil || len(devices) <= count {
			return devices, f.kind, err
		}
		accelerators, err := takeShare(devices[count:], count) // it lists its CPUs first
		return accelerators, f.kind, errors.Join(err, closeAll(devices[:count]))
	}
	return nil, "", fmt.Errorf("--device is %q, but must be cpu, cuda, opencl or tensorflow", f.kind)
}

// gpus counts those that the flags choose. If they cannot be listed, open says why.
func (f *deviceFlags) gpus() int {
	switch f.kind {
	case "cuda":
		all, _ := cuda.List()
		return len(all)
	case "opencl":
		all, _ := opencl.List()
		return len(all)
	}
	return 0
}

// limited returns the option for a limit, or nil for none.
func limited[Option any](with func(bytes int64) Option, limit *int64) (none Option) {
	if limit == nil {
		return none
	}
	return with(*limit)
}

var precisions = map[string]cuda.Precision{"float32": cuda.Float32, "tf32": cuda.TF32, "bfloat16": cuda.BFloat16}

func (f *deviceFlags) openCUDA(count int, limit cuda.Option) (devices []customdevice.Device, kernels string, err error) {
	if f.cublas == "" {
		devices, err = cuda.Devices(count, limit)
		return devices, "cuda", err
	}
	precision, ok := precisions[strings.ToLower(f.cublas)]
	if !ok {
		return nil, "", fmt.Errorf("--cublas is %q, but must be float32, tf32 or bfloat16", f.cublas)
	}
	devices, err = cuda.Devices(count, limit, cuda.WithCuBLAS(precision))
	return devices, "cublas", err
}

// takeShare keeps up to count of a machine's devices, chosen by this process's local rank, and closes the rest.
func takeShare(devices []customdevice.Device, count int) ([]customdevice.Device, error) {
	var preferred []customdevice.Device
	for _, index := range launcher.Detect().Preference(len(devices)) {
		preferred = append(preferred, devices[index])
	}
	count = min(count, len(preferred))
	return preferred[:count], closeAll(preferred[count:])
}

func closeAll(devices []customdevice.Device) (err error) {
	for _, d := range devices {
		err = errors.Join(err, d.Close())
	}
	return err
}

type deviceRow struct {
	Name        customdevice.Name `json:"name"`
	Type        string            `json:"type"`
	Kernels     string            `json:"kernels"`
	Model       string            `json:"model,omitempty"`
	MemoryLimit int64             `json:"memory_limit_bytes,omitempty"`
}

func (r deviceRow) String() string {
	text := fmt.Sprintf("%v  %s kernels", r.Name, r.Kernels)
	if r.MemoryLimit != 0 {
		text += fmt.Sprintf(", up to %.1f GiB", float64(r.MemoryLimit)/(1<<30))
	}
	if r.Model != "" {
		text += ", " + r.Model
	}
	return text
}

func usableCores() int { return runtime.GOMAXPROCS(0) }

func devicesCommand() *cobra.Command {
	var plugins []string
	cmd := &cobra.Command{
		Use:   "devices",
		Short: "List the devices that this machine offers: its CPUs, and those of CUDA, OpenCL and TensorFlow",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			rows, err := listDevices(plugins, loggerTo(cmd.ErrOrStderr()))
			for i := 0; err == nil && i < len(rows); i++ {
				err = printResult(cmd, rows[i])
			}
			return err
		},
	}
	cmd.Flags().StringArrayVar(&plugins, "plugin", nil, "`file` of a plug-in whose devices to list too; may be repeated")
	return cmd
}

func listDevices(plugins []string, logger *slog.Logger) (rows []deviceRow, err error) {
	list := func(kernels string, devices []customdevice.Device, openErr error) {
		for _, d := range devices {
			row := deviceRow{Name: d.Name(), Type: d.Name().Type, Kernels: kernels}
			if own, ok := d.(*cpu.Device); ok {
				row.MemoryLimit = own.Memory().Limit
			}
			rows = append(rows, row)
		}
		err = errors.Join(err, openErr, closeAll(devices))
	}
	list(cpu.Kernels(), cpu.Devices(usableCores()), nil)
	if devices, err := tensorflow.Open(); !errors.Is(err, tensor.NotFound) || os.Getenv("LOCKSTEP_TENSORFLOW") != "" {
		list("tensorflow", devices, err)
	}
	for _, path := range plugins {
		devices, err := plugin.Open(path)
		list("plugin", devices, err)
	}
	// These come last, since drivers load the system's libstdc++, which may be too old for the libraries above.
	return slices.Concat(rows, listGPUs("cuda", cuda.List, logger), listGPUs("opencl", opencl.List, logger)), err
}

// listGPUs keeps quiet about an API that the machine lacks, unless the user has named its library or platform. One that is broken must
// not hide the other devices.
func listGPUs[Info cuda.Info | opencl.Info](api string, list func() ([]Info, error), logger *slog.Logger) (rows []deviceRow) {
	gpus, err := list()
	variable := "LOCKSTEP_" + strings.ToUpper(api)
	if err != nil && (!errors.Is(err, tensor.NotFound) || os.Getenv(variable)+os.Getenv(variable+"_PLATFORM") != "") {
		logger.Warn("the devices of "+api+" cannot be listed", "error", err)
	}
	for _, info := range gpus {
		gpu := cuda.Info(info)
		rows = append(rows, deviceRow{Name: gpu.Name, Type: gpu.Name.Type, Kernels: api, Model: gpu.Model, MemoryLimit: gpu.MemoryLimit})
	}
	return rows
}
