package main

import (
	"fmt"
	"runtime"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/cpu"
)

type deviceRow struct {
	Name        customdevice.Name `json:"name"`
	Type        string            `json:"type"`
	Kernels     string            `json:"kernels"`
	MemoryLimit int64             `json:"memory_limit_bytes"`
}

func (r deviceRow) String() string {
	return fmt.Sprintf("%v  %s kernels, up to %.1f GiB", r.Name, r.Kernels, float64(r.MemoryLimit)/(1<<30))
}

func usableCores() int { return runtime.GOMAXPROCS(0) }

func devicesCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "devices",
		Short: "List the devices that this machine offers",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			for _, d := range cpu.Devices(usableCores()) {
				if err := printResult(cmd, deviceRow{d.Name(), d.Name().Type, cpu.Kernels(), d.(*cpu.Device).Memory().Limit}); err != nil {
					return err
				}
			}
			return nil
		},
	}
}
