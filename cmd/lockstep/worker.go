package main

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/device/remote"
)

type workerRow struct {
	Address string `json:"address"`
}

func (r workerRow) String() string { return "listening on " + r.Address }

type workerFlags struct {
	tlsFlags
	deviceFlags
	listen              string
	devices, maxClients int
	memoryLimit         int64
}

func workerCommand() *cobra.Command {
	var f workerFlags
	cmd := &cobra.Command{
		Use:   "worker",
		Short: "Serve this machine's devices to other processes",
		Long: "Serve this machine's devices to other processes, until interrupted.\n\n" +
			"With LOCKSTEP_TOKEN set, every call needs that secret. Any address but a loopback one\n" +
			"needs TLS, and either the token or client certificates.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd) },
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&f.listen, "listen", "127.0.0.1:0", "`address` to listen on; port 0 is any that is free")
	flags.IntVar(&f.devices, "devices", min(usableCores(), maxReplicas), "the most devices to serve")
	f.deviceFlags.addTo(cmd)
	flags.Int64Var(&f.memoryLimit, "memory-limit", 0, "`bytes` that all clients together may hold here (default half of the memory)")
	flags.IntVar(&f.maxClients, "max-clients", 64, "clients to serve at once")
	f.tlsFlags.addTo(cmd)
	return cmd
}

func (f *workerFlags) run(cmd *cobra.Command) error {
	if f.devices < 1 || f.devices > maxReplicas {
		return fmt.Errorf("--devices is %d, but must be from 1 to %d", f.devices, maxReplicas)
	}
	if f.tlsFlags != (tlsFlags{}) && f.certificate == "" {
		return errors.New("a worker with TLS needs a certificate; give --tls-cert and --tls-key")
	}
	options, err := f.options()
	if err != nil {
		return err
	}
	options = append(options, remote.WithMaxClients(f.maxClients), remote.WithLogger(loggerTo(cmd.ErrOrStderr())))
	var limit *int64
	if cmd.Flag("memory-limit").Changed {
		options, limit = append(options, remote.WithMemoryLimit(f.memoryLimit)), &f.memoryLimit
	}
	devices, _, err := f.open(f.devices, limit)
	if err != nil {
		return err
	}
	scheduleAsBatch()
	worker, err := remote.Listen(f.listen, slices.Compact(devices), options...)
	if err != nil {
		return err
	}
	if err = printResult(cmd, workerRow{worker.Address()}); err == nil {
		<-cmd.Context().Done()
	}
	return errors.Join(err, worker.Close())
}
