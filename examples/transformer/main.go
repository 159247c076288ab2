// Transformer trains a small character-level model on a text file, on every core, and prints a sample.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"runtime"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/dataset"
	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/parallel"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/train"
)

func main() {
	steps, length := flag.Int("steps", 2000, "steps to train for"), flag.Int("length", 400, "characters to print")
	if flag.Parse(); flag.NArg() != 1 {
		log.Fatal("usage: transformer [-steps N] [-length N] file.txt")
	}
	data, err := os.ReadFile(flag.Arg(0))
	if err != nil {
		log.Fatal(err)
	}
	sample, err := run(context.Background(), data, *steps, *length)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(sample)
}

func run(ctx context.Context, data []byte, steps, length int) (string, error) {
	text, err := newText(data)
	if err != nil {
		return "", err
	}
	device, err := parallel.New(cpu.Devices(runtime.GOMAXPROCS(0)))
	if err != nil {
		return "", err
	}
	defer device.Close()
	model, job, err := newJob(ctx, device, text, steps)
	if err != nil {
		return "", err
	}
	job.AfterStep = func(p train.Progress) error {
		if p.Steps%100 == 0 {
			log.Printf("step %d: loss %.3f, accuracy %.2f", p.Steps, p.Loss, p.Metrics["accuracy"])
		}
		return nil
	}
	if _, err := train.Fit(ctx, job); err != nil {
		return "", err
	}
	return sample(ctx, device, model, text, length)
}

func newJob(ctx context.Context, device customdevice.Device, text *text, steps int) (nn.Layer, train.Job, error) {
	model, variables, err := nn.Build(ctx, device, 0, func(b *nn.Builder) nn.Layer { return transformer(b, len(text.alphabet)) })
	if err != nil {
		return nil, train.Job{}, err
	}
	optimizer, optimizerErr := train.NewAdamW(ctx, variables)
	data, dataErr := dataset.NewStream(func(context.Context, int) (dataset.Reader, error) {
		return excerpts{text, rand.New(rand.NewPCG(0, 0))}, nil
	}, 16)
	return model, train.Job{
		Device: device, Data: data, Optimizer: optimizer, Steps: steps, MaxGradientNorm: 1,
		Schedule: train.WarmUp(steps/10, train.Cosine(0.005, steps-steps/10)),
		Loss: func(s *ops.Scope, fields []ops.Handle) ops.Handle {
			logits := model.Forward(s, fields[0])
			train.Report(s, "accuracy", train.Correct(s, logits, fields[1]))
			return nn.CrossEntropy(s, logits, fields[1])
		},
	}, errors.Join(optimizerErr, dataErr)
}

// sample goes on from the text's first character.
func sample(ctx context.Context, device customdevice.Device, model nn.Layer, text *text, length int) (string, error) {
	const temperature = 0.7
	codes, characters := []int32{text.codes[0]}, []rune{text.alphabet[text.codes[0]]}
	for len(codes) < length {
		next, err := ops.Eval(ctx, device, func(s *ops.Scope) ops.Handle {
			seen := codes[max(len(codes)-min(window, len(text.codes)-1), 0):]
			logits := ops.Slice(s, model.Forward(s.In(ops.Inference), ops.Const(s, [][]int32{seen})), 1, -1, ops.End)
			// The largest of the logits plus Gumbel noise is a draw from their softmax.
			noise := ops.Log(s, ops.Neg(s, ops.Log(s, ops.RandomUniform(s, logits))))
			return ops.ArgMax(s, ops.Sub(s, logits, ops.Scale(s, noise, temperature)), -1)
		}, ops.WithSeed(1, uint64(len(codes))))
		if err != nil {
			return "", err
		}
		code, err := tensor.Item[int64](next)
		if err != nil {
			return "", err
		}
		codes, characters = append(codes, int32(code)), append(characters, text.alphabet[code])
	}
	return string(characters), nil
}
