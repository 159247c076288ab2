package main

import (
	"bytes"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp/cmpopts"

	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/onnx"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
)

// clickJob trains a recommender whose table and hidden layer can be sharded. It has three steps an epoch, the last with an empty shard.
func clickJob(t *testing.T) []string {
	const rows = 9000
	layers, variables, err := nn.Build(t.Context(), kit.CPU(t, 0), 1, func(b *nn.Builder) nn.Layer {
		return nn.Sequential{nn.NewEmbedding(b, "table", rows, 8), nn.Flatten(), nn.NewDense(b, "hidden", 32, 400), nn.ReLU(), nn.NewDense(b, "head", 400, 2)}
	})
	kit.OK(t, err)
	defer kit.Destroy(t, variables...)
	model := filepath.Join(t.TempDir(), "model.onnx")
	kit.OK(t, onnx.Export(t.Context(), model, onnx.Program{
		Forward:   func(s *ops.Scope, in []ops.Handle) []ops.Handle { return []ops.Handle{layers.Forward(s, in[0])} },
		Variables: variables, Inputs: []onnx.Value{{Name: "ids", DType: tensor.Int64, Shape: tensor.Shape{-1, 4}}}, Outputs: []string{"y"},
	}))
	random, ids, labels := rand.New(rand.NewPCG(1, 2)), make([][4]int, 35), make([]int, 35)
	for i := range ids {
		ids[i], labels[i] = [4]int{i % 3, random.IntN(rows), random.IntN(rows), -1}, i%3%2
	}
	data := dataFile(t, named{"ids": kit.Must(tensor.From(ids)), "label": kit.Must(tensor.From(labels))})
	return []string{"--model", model, "--data", data, "--validation", data, "--replicas", "4", "--batch", "16", "--optimizer", "adagrad", "--clip", "1", "--steps", "6"}
}

func TestSparseAndShardedRunsLearnAndAgree(t *testing.T) {
	job, folder := clickJob(t), t.TempDir()
	dense, sparse := trained(t, job), trained(t, job, "--sparse")
	kit.Equal(t, *sparse.TestAccuracy > 0.9, true)
	kit.Equal(t, *sparse.Loss, *dense.Loss, cmpopts.EquateApprox(1e-3, 0))
	kit.Equal(t, trained(t, job, "--shard"), dense)
	kit.Equal(t, trained(t, job, "--shard", "--sparse", "--eager", "--out", filepath.Join(folder, "out.onnx")), sparse)
	kit.Equal(t, trained(t, job, "--model", filepath.Join(folder, "out.onnx"), "--steps", "0").WeightsSHA256, sparse.WeightsSHA256)

	job = append(job, "--checkpoint", folder)
	trained(t, job, "--shard", "--sparse", "--background-save", "--steps", "4")
	kit.Equal(t, trained(t, job, "--sparse"), sparse)
	for words, args := range map[string][]string{"--sparse was": job, "given with --checkpoint": {"--background-save"}} {
		if _, log, status := lockstep(t, append([]string{"train"}, args...)...); status == 0 || !strings.Contains(log, words) {
			t.Errorf("got status %d and %q", status, log)
		}
	}
}

func TestShardingThatDividesNothingIsPointedOut(t *testing.T) {
	for replicas, warnings := range map[string]int{"1": 1, "2": 0} {
		_, log, _ := lockstep(t, slices.Concat([]string{"train"}, clickJob(t), []string{"--shard", "--replicas", replicas})...)
		kit.Equal(t, strings.Count(log, "--shard divides nothing"), warnings)
	}
}

func TestAShardedJobGoesBackToItsCheckpointIfAWorkerIsLost(t *testing.T) {
	job := append(clickJob(t), "--sparse", "--steps", "9")
	want := trained(t, job)
	addresses, processes := startWorkers(t, 2)
	var out bytes.Buffer
	log := &striker{strike: sync.OnceFunc(func() { kit.OK(t, processes[0].Kill()) })}
	args := []string{"--json", "--shard", "--workers", strings.Join(addresses, ","), "--checkpoint", t.TempDir(), "--checkpoint-every", "1", "--background-save"}
	run(t.Context(), slices.Concat([]string{"train"}, job, patiently, args), &out, log)
	if !strings.Contains(log.String(), "went back to the last checkpoint") {
		t.Fatalf("the log is %q", log)
	}
	kit.Equal(t, outcome(t, out.Bytes()), want)
}
