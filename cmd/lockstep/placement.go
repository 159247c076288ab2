package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/device/remote"
	"github.com/lockstep/lockstep/internal/arithmetic"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
)

// onMachine trains on devices of this process.
func (f *trainFlags) onMachine(cmd *cobra.Command) error {
	if !cmd.Flag("replicas").Changed {
		f.replicas = cmp.Or(f.gpus(), f.replicas)
	}
	return f.onOwnDevices(cmd, f.replicas, f.newParallel)
}

type joiner func(replicas []customdevice.Device) (customdevice.Device, error)

func (f *trainFlags) onOwnDevices(cmd *cobra.Command, count int, join joiner) error {
	devices, kernels, err := f.open(count, nil)
	if err != nil {
		return err
	}
	replicas := make([]customdevice.Device, count)
	for i := range replicas {
		replicas[i] = devices[i%len(devices)]
	}
	f.kernels = kernels
	return f.runOn(cmd, replicas, join)
}

func (f *trainFlags) newParallel(replicas []customdevice.Device) (customdevice.Device, error) {
	return parallel.New(replicas, f.parallelOptions()...)
}

func (f *trainFlags) onWorkers(cmd *cobra.Command) error {
	options, err := f.options()
	if err != nil {
		return err
	}
	options = append(options, remote.WithTimeout(f.workerTimeout), remote.WithLogger(loggerTo(cmd.ErrOrStderr())))
	if cmd.Flag("join-timeout").Changed {
		options = append(options, remote.WithStartupWait(f.joinTimeout))
	}
	cluster, err := remote.Connect(cmd.Context(), remote.Jobs{"worker": f.workers}, options...)
	if errors.Is(err, tensor.Unavailable) && !cmd.Flag("join-timeout").Changed {
		return fmt.Errorf("%w; if a worker is still starting, wait for it with --join-timeout", err)
	}
	if err != nil {
		return err
	}
	defer cluster.Close()
	if !cmd.Flag("replicas").Changed {
		f.replicas = len(cluster.Devices())
	}
	f.cluster = cluster
	return f.runOn(cmd, cluster.Replicas(f.replicas), f.newParallel)
}

func (f *trainFlags) onRanks(cmd *cobra.Command) error {
	return f.asRank(cmd, &f.tlsFlags, func(transport collective.Transport) error {
		rank, ranks := transport.Rank(), transport.Size()
		if !cmd.Flag("replicas").Changed {
			f.replicas = ranks
		}
		if f.replicas < ranks {
			return fmt.Errorf("--replicas is %d, but each of the %d ranks needs one", f.replicas, ranks)
		}
		f.follower = rank > 0
		if f.follower {
			f.trace = ""
		}
		return f.onOwnDevices(cmd, (f.replicas+ranks-1-rank)/ranks, func(replicas []customdevice.Device) (customdevice.Device, error) {
			device, err := parallel.Join(cmd.Context(), transport, replicas, f.parallelOptions()...)
			if err == nil && customdevice.Replicas(device) != f.replicas {
				err = fmt.Errorf("--replicas is %d here, and the ranks have %d together; give all the same", f.replicas, customdevice.Replicas(device))
				return nil, errors.Join(err, device.Close())
			}
			return device, err
		})
	})
}

// kernelsInUse names those of all the job's processes, and warns of a mix whose results depend on the placement.
func (t *trainer) kernelsInUse(ctx context.Context) (string, error) {
	if t.cluster != nil {
		return kernelsOf(t.cluster), nil // which warns by itself
	}
	mix := arithmetic.Mix{arithmetic.Of(t.kernels, arithmetic.Revision)}
	if processes := parallel.Processes(t.device); processes != nil {
		all, err := collective.AllGather(ctx, processes, nil, []byte(mix[0].String()+" "))
		if err != nil {
			return "", err
		}
		for _, name := range strings.Fields(string(all)) {
			mix = append(mix, arithmetic.Parse(name))
		}
	}
	mix.Warn(ctx, t.logger)
	return strings.Join(mix.Names(mix), "+"), nil
}

// kernelsOf names all that have computed for the cluster so far.
func kernelsOf(cluster *remote.Cluster) string {
	names := strings.Split(strings.Join(cluster.Kernels(), "+"), "+")
	slices.Sort(names)
	return strings.Join(slices.Compact(names), "+")
}

func (f *trainFlags) parallelOptions() []parallel.Option {
	if f.shard {
		return []parallel.Option{parallel.WithSharding(0)}
	}
	return nil
}
