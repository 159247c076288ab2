package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/collective"
	"github.com/lockstep/lockstep/collective/mpi"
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
	cluster, err := remote.Connect(cmd.Context(), remote.Jobs{"worker": f.workers}, options...)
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
	return asRank(cmd, f.nativeMPI, func(job *mpi.Job) error {
		if !cmd.Flag("replicas").Changed {
			f.replicas = job.Size()
		}
		if f.replicas < job.Size() {
			return fmt.Errorf("--replicas is %d, but each of the %d ranks needs one", f.replicas, job.Size())
		}
		if f.follower = job.Rank() > 0; f.follower {
			f.trace = ""
		}
		return f.onOwnDevices(cmd, (f.replicas+job.Size()-1-job.Rank())/job.Size(), func(replicas []customdevice.Device) (customdevice.Device, error) {
			return parallel.Join(cmd.Context(), job.Transport(), replicas, f.parallelOptions()...)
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

// farewellTimeout bounds the wait for the other ranks, once this one is done.
const farewellTimeout = time.Minute

// asRank does this process's part of an MPI job. Only rank 0 prints, and it speaks for the others' failures too.
func asRank(cmd *cobra.Command, native bool, work func(*mpi.Job) error) error {
	var options []mpi.Option
	if native {
		options = append(options, mpi.WithNativeAllReduce())
	}
	job, err := mpi.Init(options...)
	if err != nil {
		return err
	}
	if job.Rank() > 0 {
		cmd.SetOut(io.Discard)
		cmd.SetErr(io.Discard)
	}
	last := job.Transport()
	err = work(job)
	ctx, cancel := context.WithTimeout(context.WithoutCancel(cmd.Context()), farewellTimeout)
	defer cancel()
	failure, endErr := firstFailure(ctx, last, err)
	if endErr = cmp.Or(endErr, job.Finalize(ctx)); endErr != nil {
		return fmt.Errorf("rank %d: %w", job.Rank(), cmp.Or(err, endErr))
	}
	return failure
}

// firstFailure gives rank 0 the error of the lowest rank that did not merely follow another's, and the others nil.
func firstFailure(ctx context.Context, t collective.Transport, own error) (failure, err error) {
	var line []byte
	if own != nil {
		line = fmt.Appendf(nil, "%t rank %d: %v\x00", errors.Is(own, tensor.Aborted), t.Rank(), own)
	}
	err = collective.RunOver(ctx, []collective.Transport{t}, func(ctx context.Context, c *collective.Comm) (err error) {
		line, err = collective.Gather(ctx, c, nil, line, 0)
		return err
	})
	if err != nil || len(line) == 0 {
		return nil, err
	}
	_, text, _ := strings.Cut(slices.Min(strings.Split(strings.TrimSuffix(string(line), "\x00"), "\x00")), " ")
	return errors.New(strings.TrimPrefix(text, "rank 0: ")), nil
}

func (f *trainFlags) parallelOptions() []parallel.Option {
	if f.shard {
		return []parallel.Option{parallel.WithSharding(0)}
	}
	return nil
}
