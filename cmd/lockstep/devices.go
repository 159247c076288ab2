package main

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/device/plugin"
	"github.com/lockstep/lockstep/device/tensorflow"
	"github.com/lockstep/lockstep/internal/launcher"
	"github.com/lockstep/lockstep/tensor"
)

// deviceFlags say what this process's replicas run on.
type deviceFlags struct{ kind, plugin string }

func (f *deviceFlags) addTo(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.kind, "device", "cpu", "what to compute on: cpu, or tensorflow for its accelerators or else its CPUs")
	cmd.Flags().StringVar(&f.plugin, "plugin", "", "`file` of a plug-in to compute on, in place of --device")
	cmd.MarkFlagsMutuallyExclusive("device", "plugin")
}

// open returns from one up to count devices, and the name of their kernels.
func (f *deviceFlags) open(count int, options ...cpu.Option) (devices []customdevice.Device, kernels string, err error) {
	switch {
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
		return cpu.Devices(count, options...), cpu.Kernels(), nil
	case f.kind == "tensorflow":
		devices, err = tensorflow.Open(tensorflow.WithCPUs(count))
		if err != nil || len(devices) <= count {
			return devices, f.kind, err
		}
		accelerators, err := takeShare(devices[count:], count) // it lists its CPUs first
		return accelerators, f.kind, errors.Join(err, closeAll(devices[:count]))
	}
	return nil, "", fmt.Errorf("--device is %q, but must be cpu or tensorflow", f.kind)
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
	MemoryLimit int64             `json:"memory_limit_bytes,omitempty"`
}

func (r deviceRow) String() string {
	if r.MemoryLimit == 0 {
		return fmt.Sprintf("%v  %s kernels", r.Name, r.Kernels)
	}
	return fmt.Sprintf("%v  %s kernels, up to %.1f GiB", r.Name, r.Kernels, float64(r.MemoryLimit)/(1<<30))
}

func usableCores() int { return runtime.GOMAXPROCS(0) }

func devicesCommand() *cobra.Command {
	var plugins []string
	cmd := &cobra.Command{
		Use:   "devices",
		Short: "List the devices that this machine offers, TensorFlow's included if it is installed",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			rows, err := listDevices(plugins)
			for i := 0; err == nil && i < len(rows); i++ {
				err = printResult(cmd, rows[i])
			}
			return err
		},
	}
	cmd.Flags().StringArrayVar(&plugins, "plugin", nil, "`file` of a plug-in whose devices to list too; may be repeated")
	return cmd
}

func listDevices(plugins []string) (rows []deviceRow, err error) {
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
	return rows, err
}
