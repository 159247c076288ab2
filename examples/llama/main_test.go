package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"log"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/lockstep/lockstep/dataset"
	kit "github.com/lockstep/lockstep/internal/testkit"
	"github.com/lockstep/lockstep/ops"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/testutil"
)

func init() { log.SetOutput(io.Discard) }

type result struct {
	Loss   float32
	Tokens []int64
}

func llamaSays(t *testing.T, args ...string) (r result) {
	t.Helper()
	var out bytes.Buffer
	kit.OK(t, run(t.Context(), append(args, "--json"), &out))
	kit.OK(t, json.Unmarshal(out.Bytes(), &r))
	return r
}

func trainFor(t *testing.T, steps int, folder, tokens string, flags ...string) float32 {
	t.Helper()
	args := []string{"train", "--model", folder, "--data", tokens, "--batch", "3", "--lr", "0.01", "--steps", fmt.Sprint(steps)}
	return llamaSays(t, append(args, flags...)...).Loss
}

// The folders and what transformers makes of them are from bench/fixtures_transformers.py.
func TestItFollowsTransformers(t *testing.T) {
	for _, folder := range []string{"testdata/tied", "testdata/stretched"} {
		want := kit.Must(dataset.ReadSafetensors(bytes.NewReader(kit.Must(os.ReadFile(folder + ".safetensors")))))
		tokens := filepath.Join(folder, "tokens.npy")

		d := kit.CPU(t, 0)
		m, variables, err := load(t.Context(), d, folder, 0)
		kit.OK(t, err)
		kit.Destroy(t, variables...)
		logits := kit.Must(ops.Eval(t.Context(), d, func(s *ops.Scope) ops.Handle {
			all := ops.Const(s, kit.Must(dataset.ReadNPY(bytes.NewReader(kit.Must(os.ReadFile(tokens))))))
			return m.head.Forward(s, m.states(s, ops.Slice(s, all, 0, 0, 1), nil))
		}))
		kit.Equal(t, logits, want["logits"], testutil.TensorsWithin(1e-4, 1e-4))

		losses := kit.Must(tensor.View[float32](want["losses"]))
		for steps, replicas := range map[int]string{1: "1", 2: "4", 8: "2"} {
			kit.Equal(t, trainFor(t, steps, folder, tokens, "--replicas", replicas), losses[steps-1], testutil.TensorsWithin(1e-4, 0))
		}
	}
}

func TestWhatItSavesIsTheModelThatItTrained(t *testing.T) {
	const folder, tokens = "testdata/stretched", "testdata/stretched/tokens.npy"
	first := trainFor(t, 1, folder, tokens)
	for _, rank := range []string{"0", "2"} {
		out := filepath.Join(t.TempDir(), "tuned")
		trainFor(t, 4, folder, tokens, "--lora", rank, "--replicas", "2", "--out", out)
		next := trainFor(t, 5, folder, tokens, "--lora", rank) // on the first batch again
		kit.Equal(t, trainFor(t, 1, out, tokens), next, testutil.TensorsWithin(1e-4, 0))
		if next > first-0.1 {
			t.Errorf("with rank %s, the loss went from %v to %v", rank, first, next)
		}
	}
}

func copyOf(t *testing.T, folder string) string {
	t.Helper()
	copied := t.TempDir()
	kit.OK(t, os.CopyFS(copied, os.DirFS(folder)))
	return copied
}

func TestSavingOverShardsLeavesNoneOfThem(t *testing.T) {
	folder := copyOf(t, "testdata/stretched")
	trainFor(t, 1, folder, filepath.Join(folder, "tokens.npy"), "--out", folder)
	kit.Equal(t, kit.Must(fs.Glob(os.DirFS(folder), "model*")), []string{"model.safetensors"})
}

func TestATiedModelWithAnotherHeadIsRefused(t *testing.T) {
	folder := copyOf(t, "testdata/stretched")
	path := filepath.Join(folder, "config.json")
	tied := bytes.Replace(kit.Must(os.ReadFile(path)), []byte(`"tie_word_embeddings": false`), []byte(`"tie_word_embeddings": true`), 1)
	kit.OK(t, os.WriteFile(path, tied, 0o600))
	_, _, err := load(t.Context(), kit.CPU(t, 0), folder, 0)
	kit.Error(t, err, tensor.InvalidArgument, "tie_word_embeddings")
}

func TestItTellsTheStory(t *testing.T) {
	folder := os.Getenv("LOCKSTEP_TEST_LLAMA")
	if folder == "" {
		t.Skip("LOCKSTEP_TEST_LLAMA does not name the folder of stories260K")
	}
	var want result
	kit.OK(t, json.Unmarshal(kit.Must(os.ReadFile(filepath.Join(folder, "greedy.json"))), &want))
	kit.Equal(t, llamaSays(t, "generate", "--model", folder, "--prompt", "1", "--tokens", "200").Tokens, want.Tokens)
}

func TestSamplesFollowTheirSeed(t *testing.T) {
	sample := func(seed string) []int64 {
		return llamaSays(t, "generate", "--model", "testdata/tied", "--prompt", "1, 2", "--tokens", "12", "--temperature", "2", "--seed", seed).Tokens
	}
	kit.Equal(t, sample("1"), sample("1"))
	kit.Equal(t, slices.Equal(sample("1"), sample("2")), false)
}

func TestOtherModelsAreRefusedByName(t *testing.T) {
	for config, words := range map[string]string{
		`{"model_type": "mistral"}`:                                         "mistral",
		`{"model_type": "llama", "hidden_act": "gelu"}`:                     "gelu",
		`{"model_type": "llama", "rope_scaling": {"type": "linear"}}`:       "linear",
		`{"model_type": "llama", "rope_parameters": {"rope_type": "yarn"}}`: "yarn",
		`{"model_type": "llama", "rope_scaling": {"rope_type": "llama3"}}`:  "low_freq_factor",
		`{"model_type": "llama", "quantization_config": {}}`:                "quantization_config",
		`{"model_type": "llama", "partial_rotary_factor": 0.5}`:             "partial_rotary_factor",
		`{"model_type": "llama", "num_key_value_heads": 5}`:                 "num_key_value_heads",
		`{"model_type": "llama", "is_causal": false}`:                       "is_causal",
		`{"model_type": "llama", "hidden_size": 0}`:                         "positive",
	} {
		folder := t.TempDir()
		kit.OK(t, os.WriteFile(filepath.Join(folder, "config.json"), []byte(config), 0o600))
		if _, _, err := load(t.Context(), kit.CPU(t, 0), folder, 0); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("%s gives the error %v, which should mention %s", config, err, words)
		}
	}
}
