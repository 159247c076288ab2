package huggingface_test

import (
	"context"
	"fmt"
	"io/fs"
	"os"

	"github.com/lockstep/lockstep/device/cpu"
	"github.com/lockstep/lockstep/huggingface"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/variable"
)

// This takes only the embedding of a model. The program examples/llama takes all of one.
func Example() {
	ctx := context.Background()
	config := struct {
		Vocabulary int `json:"vocab_size"`
		Width      int `json:"hidden_size"`
	}{Vocabulary: 32000, Width: 4096}
	folder, err := huggingface.Open("../examples/llama/testdata/tied", &config, "llama")
	if err != nil {
		panic(err)
	}
	_, variables, err := huggingface.Load(ctx, cpu.New(0), 0, folder, func(b *nn.Builder) *nn.Embedding {
		return nn.NewEmbedding(b, "model.embed_tokens", config.Vocabulary, config.Width)
	}, variable.WithOthersIgnored())
	if err != nil {
		panic(err)
	}
	fmt.Println(variables[0])

	out, err := os.MkdirTemp("", "model")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(out) //nolint:errcheck // it is only temporary
	if err := folder.SaveAs(ctx, out, variables); err != nil {
		panic(err)
	}
	fmt.Println(fs.Glob(os.DirFS(out), "*"))
	// Output:
	// mirrored variable "model.embed_tokens.weight", float32[24,16] on CPU:0
	// [config.json generation_config.json model.safetensors] <nil>
}
