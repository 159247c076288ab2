package main

import (
	"fmt"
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

	defaultLabel = "label"
)

type trainFlags struct {
	data, model, schedule, init, out, trace, checkpoint         string
	label, validation, loss, optimizer, digests                 string
	replicas, batch, epochs, steps, checkpointEvery, microBatch int
	rate, momentum, weightDecay, clip                           float64
	seed                                                        uint64
	shuffle, eager, sparse, shard, backgroundSave               bool
	freeze, workers                                             []string
	workerTimeout                                               time.Duration
	tableFlags
	imageFlags
	validationFlags
	relearn bool
	rankFlags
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
		Short: "Train a model data-parallel",
		Long: "Train an ONNX model or a built-in image classifier data-parallel, on each batch's mean loss.\n\n" +
			"Without --data it uses the first 2,000 training and 500 test images of Fashion-MNIST\n" +
			"(Zalando Research, MIT licence), which are built in.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			switch err := f.check(cmd); {
			case err != nil:
				return err
			case f.isRank():
				return f.onRanks(cmd)
			case f.workers != nil:
				return f.onWorkers(cmd)
			}
			return f.onMachine(cmd)
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&f.data, "data", "", "`path` of the examples: a CSV, TSV or Parquet file, or a folder or pattern of those; a folder with a folder of images for each class; "+
		"an .npz or .safetensors file; or a folder of MNIST's IDX files")
	flags.StringVar(&f.label, "label", defaultLabel, "`name` of the column or array of targets")
	flags.StringVar(&f.validation, "validation", "", "`data` to evaluate on, of the kinds that --data takes")
	flags.StringVar(&f.model, "model", "mlp", "the model: "+modelNames())
	flags.StringVar(&f.loss, "loss", crossEntropy, "the loss of the model's first output: "+oneOf(objectives))
	flags.IntVar(&f.replicas, "replicas", min(usableCores(), maxReplicas), "devices that share each batch; on GPUs one each, with --workers all of theirs, and with --tcp or --mpi one a rank")
	f.deviceFlags.addTo(cmd)
	flags.IntVar(&f.batch, "batch", 256, "examples per step, over all replicas")
	flags.IntVar(&f.epochs, "epochs", 20, "passes over the training data")
	flags.IntVar(&f.steps, "steps", 0, "steps to take, in place of --epochs; 0 only evaluates")
	flags.Float64Var(&f.rate, "lr", 0.05, "learning rate")
	flags.StringVar(&f.optimizer, "optimizer", "sgd", oneOf(optimizers))
	flags.Float64Var(&f.momentum, "momentum", 0.9, "momentum of sgd")
	flags.Float64Var(&f.weightDecay, "weight-decay", 0, "weight decay (default 0, and 0.01 for adamw)")
	flags.Float64Var(&f.clip, "clip", 0, "largest `norm` of a step's gradient (default no limit)")
	flags.IntVar(&f.microBatch, "micro-batch", 0, "most `examples` to work on at a time, to save memory (default the batch)")
	flags.BoolVar(&f.sparse, "sparse", false, "change only the rows that a step looks up, in tables that are only looked up")
	flags.BoolVar(&f.shard, "shard", false, "divide the weights and the optimizer's state among the replicas, in place of a copy in each process")
	flags.StringVar(&f.schedule, "schedule", "constant", "learning rate schedule: constant or cosine")
	flags.Uint64Var(&f.seed, "seed", 0, "seed of the first weights, of the order of examples and of dropout")
	flags.BoolVar(&f.shuffle, "shuffle", true, "shuffle each epoch")
	flags.StringVar(&f.init, "init", "", "safetensors `file` of weights to start from, or the index of several")
	flags.StringSliceVar(&f.freeze, "freeze", nil, "`names` of layers or weights that are to stay as they are, with commas between")
	flags.StringVar(&f.out, "out", "", "`file` to write at the end: the model if its name ends in .onnx, and else the weights as safetensors")
	f.validationFlags.addTo(cmd)
	f.tableFlags.addTo(cmd)
	f.addLearningTo(cmd)
	f.imageFlags.addTo(cmd)
	flags.BoolVar(&f.relearn, "relearn", false, "pass over the encoding of columns or images that --model or --init was saved with")
	flags.StringVar(&f.checkpoint, "checkpoint", "", "`folder` to save checkpoints in, and to resume from")
	flags.IntVar(&f.checkpointEvery, "checkpoint-every", 0, "`steps` between checkpoints (default one epoch)")
	flags.BoolVar(&f.backgroundSave, "background-save", false, "go on training while a checkpoint is written, for up to twice the memory")
	flags.BoolVar(&f.eager, "eager", false, "issue each step's ops one by one, in place of a traced call")
	flags.StringVar(&f.trace, "trace", "", "`file` to write a timeline of the last steps to, for Perfetto")
	flags.StringVar(&f.digests, "digests", "", "`file` to append a hash of each variable to after each step, for lockstep compare")
	flags.StringSliceVar(&f.workers, "workers", nil, "`addresses` of workers to spread the replicas over, with commas between")
	flags.DurationVar(&f.workerTimeout, "worker-timeout", 10*time.Second, "how long a worker may be silent before its replicas move")
	f.rankFlags.addTo(cmd, "spread the replicas over")
	f.tlsFlags.addTo(cmd)
	return cmd
}

func modelNames() string { return oneOf(models) + ", or a file whose name ends in .onnx" }

// oneOf lists the keys as choices.
func oneOf[T any](choices map[string]T) string {
	names := slices.Sorted(maps.Keys(choices))
	return strings.Join(names[:len(names)-1], ", ") + " or " + names[len(names)-1]
}

func isONNX(path string) bool { return strings.EqualFold(filepath.Ext(path), ".onnx") }

func (f *trainFlags) check(cmd *cobra.Command) error {
	if f.optimizer == "adamw" && !cmd.Flag("weight-decay").Changed {
		f.weightDecay = 0.01
	}
	return checkRules(cmd, slices.Concat(f.rankFlags.rules(), f.tableFlags.rules(), f.imageFlags.rules(), f.validationRules(), []rule{
		{"data", f.data != "", "a file or a folder"},
		{"label", f.label != "", "the name of a column or an array"},
		{"validation", f.validation != "", "a file or a folder"},
		{"model", models[f.model] != nil || isONNX(f.model), modelNames() + ", as torch.onnx.export writes"},
		{"loss", objectives[f.loss] != nil, oneOf(objectives)},
		{"optimizer", optimizers[f.optimizer] != nil, oneOf(optimizers)},
		{"shuffle-window", f.shuffleWindow >= 1 && f.stream && f.shuffle, "1 or more, and come with --stream and a shuffle"},
		{"momentum", f.optimizer == "sgd", "given only with --optimizer sgd"},
		{"weight-decay", 0 <= f.weightDecay && f.weightDecay <= math.MaxFloat32, "a finite number, 0 or more"},
		{"clip", f.clip > 0 && f.clip <= math.MaxFloat32, "a finite number above 0"},
		{"micro-batch", f.microBatch >= 1, "1 or more"},
		{"replicas", 1 <= f.replicas && f.replicas <= maxReplicas, fmt.Sprint("from 1 to ", maxReplicas)},
		{"batch", f.batch >= 1, "1 or more"},
		{"epochs", 1 <= f.epochs && f.epochs <= maxEpochs, fmt.Sprint("from 1 to ", maxEpochs)},
		{"steps", f.steps >= 0, "0 or more"},
		{"lr", f.rate > 0 && f.rate <= math.MaxFloat32, "a finite number above 0"},
		{"momentum", 0 <= f.momentum && f.momentum < 1, "at least 0 and below 1"},
		{"schedule", f.schedule == "constant" || f.schedule == "cosine", "constant or cosine"},
		{"init", f.init != "", "a file"},
		{"init", !isONNX(f.init), "a safetensors file; give an ONNX one to --model"},
		{"out", f.out != "", "a file"},
		{"out", !sameFile(f.out, f.data) && !sameFile(f.out, f.validation), "another file than the data"},
		{"checkpoint", f.checkpoint != "", "a folder"},
		{"checkpoint-every", f.checkpointEvery >= 1 && f.checkpoint != "", "1 or more, and come with --checkpoint"},
		{"background-save", f.checkpoint != "" || !f.backgroundSave, "given with --checkpoint"},
		{"trace", f.trace != "" && filepath.Clean(f.trace) != filepath.Clean(f.out) && filepath.Clean(f.trace) != filepath.Clean(f.init), "a file of its own"},
		{"digests", f.digests != "" && !slices.ContainsFunc([]string{f.out, f.trace, f.init, f.data, f.validation, f.model}, f.isDigests), "a file of its own"},
		{"digests", f.trains(cmd), "given only to a run that takes steps"},
		{"workers", len(f.workers) > 0 && !slices.Contains(f.workers, "") && !f.isRank(), "HOST:PORT of each, and not come with --tcp or --mpi"},
		{"worker-timeout", f.workers != nil, "given with --workers"},
		{"join-timeout", f.workers != nil || f.tcp, "given with --workers or --tcp"},
		{"tls-cert", f.workers != nil || f.tcp, "given with --workers or --tcp"},
		{"tls-key", f.workers != nil || f.tcp, "given with --workers or --tcp"},
		{"tls-ca", f.workers != nil || f.tcp, "given with --workers or --tcp"},
		{"device", f.workers == nil, "given to each worker instead"},
		{"cublas", f.workers == nil, "given to each worker instead"},
		{"plugin", f.workers == nil, "given to each worker instead"},
	}))
}

// A rule is what must hold if a flag is given.
type rule struct {
	flag  string
	holds bool
	want  string
}

func checkRules(cmd *cobra.Command, rules []rule) error {
	for _, rule := range rules {
		flag := cmd.Flag(rule.flag)
		if flag.Changed && !rule.holds {
			value := flag.Value.String()
			if list, ok := flag.Value.(interface{ GetSlice() []string }); ok {
				value = strings.Join(list.GetSlice(), ",")
			}
			return fmt.Errorf("--%s is %q, but must be %s", rule.flag, value, rule.want)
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

func (f *trainFlags) isDigests(path string) bool {
	return filepath.Clean(path) == filepath.Clean(f.digests) || sameFile(path, f.digests)
}

func sameFile(a, b string) bool {
	first, err := os.Stat(a)
	if err != nil {
		return false
	}
	second, err := os.Stat(b)
	return err == nil && os.SameFile(first, second)
}

// settings returns what a checkpoint must agree with. The replica count and a constant schedule's length may change.
func (f *trainFlags) settings(model string, training examples, steps int) map[string]string {
	settings := map[string]string{
		"--model": model, "--batch": fmt.Sprint(f.batch), "--lr": fmt.Sprint(f.rate), "--momentum": fmt.Sprint(f.momentum),
		"--schedule": f.schedule, "--shuffle": fmt.Sprint(f.shuffle), "--data": training.fingerprint(),
	}
	if f.schedule == "cosine" {
		settings["the cosine schedule's length (--epochs or --steps)"] = fmt.Sprint(steps, " steps")
	}
	// Checkpoints from before these flags have none of them, which must stay the same as their defaults.
	for name, values := range map[string][2]any{
		"--loss": {f.loss, crossEntropy}, "--optimizer": {f.optimizer, "sgd"}, "--weight-decay": {f.weightDecay, 0.0}, "--clip": {f.clip, 0.0},
		"--sparse": {f.sparse, false}, "--freeze": {sortedList(f.freeze), ""}, "--average": {f.average, 0.0}, "--augment": {strings.Join(f.augment, ","), ""},
		"the encoding": {f.encodingChoices(), ""},
	} {
		if values[0] != values[1] {
			settings[name] = fmt.Sprint(values[0])
		}
	}
	return settings
}

func sortedList(names []string) string { return strings.Join(slices.Sorted(slices.Values(names)), ",") }
