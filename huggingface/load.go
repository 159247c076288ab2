package huggingface

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/lockstep/lockstep/customdevice"
	"github.com/lockstep/lockstep/internal/invalid"
	"github.com/lockstep/lockstep/internal/job"
	"github.com/lockstep/lockstep/nn"
	"github.com/lockstep/lockstep/tensor"
	"github.com/lockstep/lockstep/variable"
)

// Tie declares that the model has no weight called name, and uses the weight called original in its place. That is how the head
// shares the embedding under tie_word_embeddings. Both names are those in the files. Call Tie before [Load].
//
// Load then skips a stored copy of the weight. It refuses a copy that differs from the original, since version 4 of
// transformers would drop that and version 5 would keep it.
func (f *Folder) Tie(name, original string) {
	if !f.isZero() {
		f.ties[name] = original
	}
}

// Load is [nn.Load] for the folder's weights. It skips the copies of tied weights, and the buffers rotary_emb.inv_freq and
// position_ids, which old releases of transformers stored. A [variable.WithRenaming] option sees only the other names.
func Load[Model any](ctx context.Context, device customdevice.Device, seed uint64, f *Folder, define func(*nn.Builder) Model,
	options ...variable.LoadOption,
) (Model, []*variable.Variable, error) {
	var none Model
	if ctx == nil {
		return none, nil, invalid.Argument("loading needs a context")
	}
	if err := job.Agree(ctx, job.Processes(device), job.Loaded, "the tied weights", f.checkTies()); err != nil {
		return none, nil, err
	}
	options = slices.Concat([]variable.LoadOption{variable.WithRenaming(f.unlessSpare)}, options)
	return nn.Load(ctx, device, seed, f.path, define, options...)
}

// unlessSpare returns the name of a stored tensor, or "" if no variable is to take it.
func (f *Folder) unlessSpare(name string) string {
	endsIn := func(parts string) bool { return strings.HasSuffix("."+name, "."+parts) }
	if _, tied := f.ties[name]; tied || endsIn("rotary_emb.inv_freq") || endsIn("position_ids") {
		return ""
	}
	return name
}

func (f *Folder) checkTies() error {
	if f.isZero() {
		return errNoFolder
	}
	for _, name := range slices.Sorted(maps.Keys(f.ties)) {
		if err := f.checkTie(name, f.ties[name]); err != nil {
			return err
		}
	}
	return nil
}

// checkTie compares values, since the two may be stored in different types.
func (f *Folder) checkTie(name, original string) error {
	weights, err := variable.OpenWeights(f.path)
	if err != nil {
		return err
	}
	defer weights.Close()
	shape, hasCopy := weights.Shape(name)
	if _, hasOriginal := weights.Shape(original); !hasCopy || !hasOriginal {
		return nil
	}
	copied, err := weights.Read(name, tensor.Float32, shape...)
	if err != nil {
		return err
	}
	want, err := weights.Read(original, tensor.Float32, shape...)
	if err != nil {
		return err
	}
	if !bytes.Equal(copied.Bytes(), want.Bytes()) {
		return invalid.Argument("%s: %s differs from %s, to which it is tied; set tie_word_embeddings to false in %s", f.path, name, original, configName)
	}
	return nil
}
