package main

import (
	"fmt"
	"hash/crc32"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/lockstep/lockstep/device/remote"
	"github.com/lockstep/lockstep/internal/atomicfile"
)

const (
	maxReplicas = 1024
	maxEpochs   = 1_000_000
	nativeUsage = "use MPI's own all-reduce, whose order of additions is its own"
)

type trainFlags struct {
	data, model, schedule, init, out, trace, checkpoint string
	replicas, batch, epochs, steps, checkpointEvery     int
	rate, momentum                                      float64
	seed                                                uint64
	shuffle, eager, mpi, nativeMPI                      bool
	workers                                             []string
	workerTimeout                                       time.Duration
	tlsFlags
	deviceFlags

	follower bool            // a rank that writes no file
	kernels  string          // of this process, if it has replicas
	cluster  *remote.Cluster // otherwise
}

func trainCommand() *cobra.Command {
	var f trainFlags
	cmd := &cobra.Command{
		Use:   "train",
		Short: "Train an image classifier data-parallel",
		Long: "Train an image classifier data-parallel, by SGD on each batch's mean loss.\n\n" +
			"Without --data it uses the first 2,000 training and 500 test images of Fashion-MNIST\n" +
			"(Zalando Research, MIT licence), which are built in.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			switch err := f.check(cmd); {
			case err != nil:
				return err
			case f.mpi:
				return f.onRanks(cmd)
			case f.workers != nil:
				return f.onWorkers(cmd)
			}
			return f.onMachine(cmd)
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&f.data, "data", "", "`folder` of the four IDX files under their MNIST names, gzipped or not")
	flags.StringVar(&f.model, "model", "mlp", "the model: "+modelNames())
	flags.IntVar(&f.replicas, "replicas", min(usableCores(), maxReplicas), "devices that share each batch; on GPUs one each, with --workers all of theirs, and with --mpi one a rank")
	f.deviceFlags.addTo(cmd)
	flags.IntVar(&f.batch, "batch", 256, "examples per step, over all replicas")
	flags.IntVar(&f.epochs, "epochs", 20, "passes over the training data")
	flags.IntVar(&f.steps, "steps", 0, "steps to take, in place of --epochs; 0 only evaluates")
	flags.Float64Var(&f.rate, "lr", 0.05, "learning rate")
	flags.Float64Var(&f.momentum, "momentum", 0.9, "momentum")
	flags.StringVar(&f.schedule, "schedule", "constant", "learning rate schedule: constant or cosine")
	flags.Uint64Var(&f.seed, "seed", 0, "seed of the first weights and of the order of examples")
	flags.BoolVar(&f.shuffle, "shuffle", true, "shuffle each epoch")
	flags.StringVar(&f.init, "init", "", "safetensors `file` of weights to start from, or the index of several")
	flags.StringVar(&f.out, "out", "", "safetensors `file` to write the trained weights to")
	flags.StringVar(&f.checkpoint, "checkpoint", "", "`folder` to save checkpoints in, and to resume from")
	flags.IntVar(&f.checkpointEvery, "checkpoint-every", 0, "`steps` between checkpoints (default one epoch)")
	flags.BoolVar(&f.eager, "eager", false, "issue each step's ops one by one, in place of a traced call")
	flags.StringVar(&f.trace, "trace", "", "`file` to write a timeline of the last steps to, for Perfetto")
	flags.StringSliceVar(&f.workers, "workers", nil, "`addresses` of workers to spread the replicas over, with commas between")
	flags.DurationVar(&f.workerTimeout, "worker-timeout", 10*time.Second, "how long a worker may be silent before its replicas move")
	f.tlsFlags.addTo(cmd)
	flags.BoolVar(&f.mpi, "mpi", false, "spread the replicas over the ranks of an MPI job")
	flags.BoolVar(&f.nativeMPI, "mpi-native", false, nativeUsage)
	return cmd
}

func modelNames() string { return strings.Join(slices.Sorted(maps.Keys(models)), " or ") }

func (f *trainFlags) check(cmd *cobra.Command) error {
	for _, rule := range []struct {
		flag  string
		holds bool
		want  string
	}{
		{"data", f.data != "", "a folder"},
		{"model", models[f.model] != nil, modelNames()},
		{"replicas", 1 <= f.replicas && f.replicas <= maxReplicas, fmt.Sprint("from 1 to ", maxReplicas)},
		{"batch", f.batch >= 1, "1 or more"},
		{"epochs", 1 <= f.epochs && f.epochs <= maxEpochs, fmt.Sprint("from 1 to ", maxEpochs)},
		{"steps", f.steps >= 0, "0 or more"},
		{"lr", f.rate > 0 && f.rate <= math.MaxFloat32, "a finite number above 0"},
		{"momentum", 0 <= f.momentum && f.momentum < 1, "at least 0 and below 1"},
		{"schedule", f.schedule == "constant" || f.schedule == "cosine", "constant or cosine"},
		{"init", f.init != "", "a file"},
		{"out", f.out != "", "a file"},
		{"checkpoint", f.checkpoint != "", "a folder"},
		{"checkpoint-every", f.checkpointEvery >= 1 && f.checkpoint != "", "1 or more, and come with --checkpoint"},
		{"trace", f.trace != "" && filepath.Clean(f.trace) != filepath.Clean(f.out) && filepath.Clean(f.trace) != filepath.Clean(f.init), "a file of its own"},
		{"workers", len(f.workers) > 0 && !slices.Contains(f.workers, "") && !f.mpi, "HOST:PORT of each, and not come with --mpi"},
		{"worker-timeout", f.workers != nil, "given with --workers"},
		{"tls-cert", f.workers != nil, "given with --workers"},
		{"tls-key", f.workers != nil, "given with --workers"},
		{"tls-ca", f.workers != nil, "given with --workers"},
		{"device", f.workers == nil, "given to each worker instead"},
		{"cublas", f.workers == nil, "given to each worker instead"},
		{"plugin", f.workers == nil, "given to each worker instead"},
		{"mpi-native", f.mpi, "given with --mpi"},
	} {
		if flag := cmd.Flag(rule.flag); flag.Changed && !rule.holds {
			return fmt.Errorf("--%s is %q, but must be %s", rule.flag, flag.Value, rule.want)
		}
	}
	return nil
}

// trains is false for --steps 0, which only evaluates.
func (f *trainFlags) trains(cmd *cobra.Command) bool {
	return f.steps > 0 || !cmd.Flag("steps").Changed
}

// checkPaths finds a file that cannot be written before there is anything to lose.
func (f *trainFlags) checkPaths(trains bool) error {
	if f.follower {
		return nil
	}
	if f.checkpoint != "" && trains { // train.Fit tries it, if the job has a step left
		if err := os.MkdirAll(f.checkpoint, 0o777); err != nil {
			return fmt.Errorf("--checkpoint must be a folder that can be made: %w", err)
		}
	}
	for _, path := range []string{f.out, f.trace} {
		if path == "" {
			continue
		}
		if err := atomicfile.Check(path); err != nil {
			return err
		}
	}
	return nil
}

// settings returns what a checkpoint must agree with. The replica count and a constant schedule's length may change.
func (f *trainFlags) settings(training examples, steps int) map[string]string {
	checksum := crc32.Update(crc32.ChecksumIEEE(training.images.Bytes()), crc32.IEEETable, training.labels.Bytes())
	settings := map[string]string{
		"--model": f.model, "--batch": fmt.Sprint(f.batch), "--lr": fmt.Sprint(f.rate), "--momentum": fmt.Sprint(f.momentum),
		"--schedule": f.schedule, "--shuffle": fmt.Sprint(f.shuffle), "--data": fmt.Sprintf("%d images with CRC %08x", training.labels.Len(), checksum),
	}
	if f.schedule == "cosine" {
		settings["the cosine schedule's length (--epochs or --steps)"] = fmt.Sprint(steps, " steps")
	}
	return settings
}
