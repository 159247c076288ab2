// Llama fine-tunes a model from a Hugging Face folder, in full or with LoRA, and generates with it.
//
//	llama train --model DIR --data tokens.npy [--batch N] [--steps N] [--lr X] [--replicas N] [--lora RANK] [--out DIR] [--json]
//	llama generate --model DIR --prompt 1,2,3 [--tokens N] [--temperature X] [--seed N] [--json]
//
// Both take --device cuda or opencl, and with cuda --cublas float32, tf32 or bfloat16.
//
// It takes and gives the numbers of tokens, and leaves text to the model's tokenizer.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"strconv"
	"strings"

	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/train"
)

func main() {
	log.SetFlags(0)
	if err := run(context.Background(), os.Args[1:], os.Stdout); err != nil {
		log.Fatal("llama: ", err)
	}
}

// A command adds its flags, and returns its work. That gives one result, and its name.
type command func(flags *flag.FlagSet) work

type work func(ctx context.Context, folder string, on hardware) (name string, result any, err error)

func run(ctx context.Context, args []string, out io.Writer) error {
	commands := map[string]command{"train": trainCommand, "generate": generateCommand}
	if len(args) == 0 || commands[args[0]] == nil {
		return errors.New("the commands are train and generate; add --help to either for its flags")
	}
	flags := flag.NewFlagSet("llama "+args[0], flag.ExitOnError)
	folder := flags.String("model", ".", "a Hugging Face folder")
	var on hardware
	flags.StringVar(&on.kind, "device", "cpu", "what to compute on: cpu, cuda or opencl")
	flags.StringVar(&on.cublas, "cublas", "", "with cuda, leave products to cuBLAS in this precision: float32, tf32 or bfloat16")
	asJSON := flags.Bool("json", false, "print the result as JSON")
	do := commands[args[0]](flags)
	_ = flags.Parse(args[1:]) // which exits on an error
	if flags.NArg() > 0 {
		return fmt.Errorf("%q is not a flag; see --help", flags.Arg(0))
	}
	name, result, err := do(ctx, *folder, on)
	if err != nil {
		return err
	}
	if *asJSON {
		return json.NewEncoder(out).Encode(map[string]any{name: result})
	}
	_, err = fmt.Fprintln(out, name, result)
	return err
}

func trainCommand(flags *flag.FlagSet) work {
	path := flags.String("data", "", "an .npy file with a row of tokens for each sequence")
	batch := flags.Int("batch", 8, "sequences in a step")
	steps := flags.Int("steps", 100, "steps to take")
	rate := flags.Float64("lr", 1e-4, "Adam's learning rate")
	replicas := flags.Int("replicas", 1, "devices that share each batch")
	rank := flags.Int("lora", 0, "train only adapters of this rank")
	out := flags.String("out", "", "a folder to write the model to")
	return func(ctx context.Context, folder string, on hardware) (string, any, error) {
		data, err := readTokens(*path, *batch)
		if err == nil && *out != "" {
			err = os.MkdirAll(*out, 0o755)
		}
		if err != nil {
			return "", nil, err
		}
		devices, err := on.open(*replicas)
		if err != nil {
			return "", nil, err
		}
		device, err := parallel.New(devices)
		if err != nil {
			return "", nil, err
		}
		defer device.Close()
		m, variables, err := load(ctx, device, folder, *rank)
		if err != nil {
			return "", nil, err
		}
		adam, err := train.NewAdam(ctx, variables)
		if err != nil {
			return "", nil, err
		}
		last, err := train.Fit(ctx, train.Job{
			Data: data, Loss: m.losses, Optimizer: adam, Schedule: train.Constant(*rate), Steps: *steps, AfterStep: logLoss,
		})
		if err != nil || *out == "" {
			return "loss", last.Loss, err
		}
		weights, err := m.adapters.Merge(ctx, variables)
		if err != nil {
			return "", nil, err
		}
		return "loss", last.Loss, m.folder.SaveAs(ctx, *out, weights)
	}
}

func readTokens(path string, batch int) (dataset.Source, error) {
	tokens, err := dataset.ReadFile(path, dataset.ReadNPY)
	if err != nil {
		return nil, fmt.Errorf("--data must be an .npy file: %w", err)
	}
	if shape := tokens.Shape(); !tokens.DType().IsInteger() || len(shape) != 2 || shape[1] < 2 {
		return nil, fmt.Errorf("%s holds %v%v; it must have a row of at least two integers for each sequence", path, tokens.DType(), shape)
	}
	return dataset.NewTable([]any{tokens}, batch)
}

func logLoss(p train.Progress) error {
	log.Printf("step %d: loss %.4f", p.Steps, p.Loss)
	return nil
}

func generateCommand(flags *flag.FlagSet) work {
	text := flags.String("prompt", "", "tokens to begin with, such as 1,2,3")
	count := flags.Int("tokens", 100, "tokens to generate")
	temperature := flags.Float64("temperature", 0, "of the sampling; 0 takes the likeliest token")
	seed := flags.Uint64("seed", 0, "of the sampling")
	return func(ctx context.Context, folder string, on hardware) (string, any, error) {
		var prompt []int64
		for word := range strings.SplitSeq(*text, ",") {
			token, err := strconv.ParseInt(strings.TrimSpace(word), 10, 64)
			if err != nil {
				return "", nil, fmt.Errorf("--prompt is %q; give the numbers of some tokens, such as 1,2,3", *text)
			}
			prompt = append(prompt, token)
		}
		if *count < 0 || !(*temperature >= 0) {
			return "", nil, errors.New("--tokens and --temperature must be 0 or more")
		}
		devices, err := on.open(1)
		if err != nil {
			return "", nil, err
		}
		device := devices[0]
		defer device.Close() //nolint:errcheck // the tokens have been read by then
		m, _, err := load(ctx, device, folder, 0)
		if err != nil {
			return "", nil, err
		}
		tokens, err := nn.Generate(ctx, device, prompt, *count, m.decoder, nn.WithSampling(*temperature, *seed))
		return "tokens", tokens, err
	}
}
